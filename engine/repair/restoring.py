"""Putting regions of the original back into a model that was derived from it."""

import contextlib
import copy
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
import onnx
from onnx import defs, version_converter

from nodewise.engine.formats.onnx_functions import subgraphs
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import RESULT_SCALE
from nodewise.engine.repair.editing import Builder, Draft, inputs_of
from nodewise.engine.repair.facts import Facts, require, stored_bytes
from nodewise.engine.repair.widening import closure
from nodewise.engine.report.schema import Name


class Original:
    """A region is known by the original's tensor in which it ends, and begins at others that have partners."""

    def __init__(self, proto: onnx.ModelProto, derived: Facts, names: Iterable[Name]) -> None:
        self.facts, self.derived = Facts(proto), derived
        if any(map(self._differs_by_opset, proto.graph.node)):
            with contextlib.suppress(RuntimeError, version_converter.ConvertError):
                self.facts = Facts(version_converter.convert_version(proto, derived.opset))
        fed = {value.name for value in proto.graph.input} - {tensor.name for tensor in proto.graph.initializer}
        varying = closure(fed, self._computed_from)
        # Sizes, flags and weights are computed again: they may equal their partners for these inputs alone.
        self.partners = {
            name.source: name.target
            for name in names
            if name.target
            and (name.source in fed or (name.source in varying and self._can_cut(name.source, name.target)))
        }

    def _computed_from(self, name: str) -> list[str]:
        readers = self.facts.readers.get(name, ())
        return [made for node in readers if node.op_type not in ("Shape", "Size") for made in node.output]

    def _differs_by_opset(self, node: onnx.NodeProto) -> bool:
        opsets = self.facts.opset, self.derived.opset
        versions = {defs.has(node.op_type, n) and defs.get_schema(node.op_type, n).since_version for n in opsets}
        return not node.domain and len(versions) > 1

    def _can_cut(self, source: str, target: str) -> bool:
        ours, theirs = self.facts.known_dtype(source), self.derived.known_dtype(target)
        if theirs is None or (ours is not None and not is_float(ours)):
            return False
        return is_float(theirs) or (ours is not None and bool(self._grid(target)))

    def _grid(self, codes: str) -> list[str]:
        """The scale and the zero point of a quantised operator's result, which others may have moved since."""
        while (node := self.derived.producers.get(codes)) and node.input:
            if (place := RESULT_SCALE.get(node.op_type)) is not None:
                return list(node.input[place : place + 2])
            codes = node.input[0]
        return []

    @cached_property
    def regions(self) -> dict[str, list[onnx.NodeProto]]:
        """Those that can be restored, in the original's order."""
        makers, functions = self.facts.producers, {(f.domain, f.name) for f in self.facts.proto.functions}
        order, found = {name: place for place, name in enumerate(makers)}, {}
        for end in (name for name in makers if name in self.partners):
            made = closure([end], lambda x: [y for y in makers[x].input if y in makers and y not in self.partners])
            nodes = list({id(makers[x]): makers[x] for x in sorted(made, key=order.__getitem__)}.values())
            if not any(
                subgraphs(n.attribute) or (n.domain, n.op_type) in functions or self._differs_by_opset(n) for n in nodes
            ):
                found[end] = nodes
        return found

    def weight_bytes(self, end: str) -> int:
        read = {name for node in self.regions[end] for name in node.input}
        return sum(stored_bytes(self.facts.stored[name]) for name in read if name in self.facts.stored)

    def regions_at(self, names: Collection[str]) -> set[str]:
        """Those to which these nodes of the derived model belong. A quantiser belongs to the result that it rounds."""
        targets = {self.partners[end] for end in self.regions}
        nodes = [node for node in self.derived.proto.graph.node if node.name in names]
        rounded = [node.input[0] for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] in targets]
        starts = [name for node in nodes if not set(node.input[:1]) & set(rounded) for name in node.output]

        def onward(name: str) -> list[str]:
            return [] if name in targets else [y for node in self.derived.readers.get(name, ()) for y in node.output]

        reached = closure([*rounded, *starts], onward)
        return {end for end in self.regions if self.partners[end] in reached}

    def joined(self, end: str, tensors: Collection[str] | None = None) -> list[str]:
        """The regions next to this one, or only those that it meets in one of `tensors`."""
        before = [x for node in self.regions[end] for x in node.input if x in self.regions]
        after = [other for other, nodes in self.regions.items() if any(end in node.input for node in nodes)]
        return [x for x in before if tensors is None or x in tensors] + (
            after if tensors is None or end in tensors else []
        )

    def _rounded_copies(self, target: str) -> list[str]:
        readers = self.derived.readers
        codes = [node.output[0] for node in readers.get(target, ()) if node.op_type == "QuantizeLinear"]
        return [node.output[0] for x in codes for node in readers.get(x, ()) if node.op_type == "DequantizeLinear"]

    def _read(self, b: Builder, source: str) -> str:
        target, wanted = self.partners[source], self.facts.known_dtype(source)
        if not is_float(self.derived.dtype(target)) and wanted is not None and is_float(wanted) and self._grid(target):
            return b("DequantizeLinear", target, *self._grid(target))
        return target if wanted is None or self.derived.holds(target, wanted) else b.cast(target, wanted)

    def _write(self, draft: Draft, b: Builder, source: str, value: str) -> None:
        target, dtype = self.partners[source], self.derived.dtype(self.partners[source])
        if not is_float(dtype):
            value = b("QuantizeLinear", value, *self._grid(target))
        elif not self.facts.holds(source, dtype):
            value = b.cast(value, dtype)
        draft.supply(b, b("Identity", value) if self.facts.holds(source, dtype) else value, target)

    def restored(self, ends: Iterable[str]) -> tuple[onnx.ModelProto, list[str]]:
        """The model with these regions as in the original and their results unrounded, and the original's nodes."""
        by_target = {self.partners[end]: end for end in self.regions}  # Of two with one partner, the later.

        def absorbed(end: str) -> list[str]:
            """A quantiser may also do the work of the activation that follows."""
            return [
                by_target[x] for x in (self.partners[end], *self._rounded_copies(self.partners[end])) if x in by_target
            ]

        chosen, draft = closure(ends, absorbed), Draft(self.derived)
        require(chosen)
        b, values, names = draft.builder("restored"), {"": ""}, dict[str, str]()
        weights = {tensor.name: tensor for tensor in self.facts.proto.graph.initializer}
        for node in (node for end, nodes in self.regions.items() if end in chosen for node in nodes):
            if node.name in names.values():
                continue
            for name in (name for name in node.input if name not in values):
                if name in self.partners:
                    values[name] = self._read(b, name)
                else:
                    require(name in weights)
                    values[name] = _with_weight(draft, b, weights[name])
            b.nodes.append(new := copy.deepcopy(node))
            new.name = b.fresh(node.name or node.op_type)
            names[new.name] = node.name or new.name
            new.input[:], new.output[:] = [values[x] for x in node.input], [x and b.fresh(x) for x in node.output]
            values |= {
                x: y for x, y in zip(node.output, new.output, strict=True) if x in chosen or x not in self.partners
            }
        for end in (end for end in self.regions if end in chosen and by_target[self.partners[end]] == end):
            self._write(draft, b, end, values[end])
            for name in (name for name in self._rounded_copies(self.partners[end]) if name not in by_target):
                draft.supply(b, self.partners[end], name)
        return _with_names(draft.finished(), names, self.facts.proto)


def _with_weight(draft: Draft, b: Builder, tensor: onnx.TensorProto) -> str:
    if draft.proto.ir_version <= 3:  # It would have to be an input too.
        return b.constant(np.array(onnx.numpy_helper.to_array(tensor)))
    draft.proto.graph.initializer.append(tensor)
    draft.proto.graph.initializer[-1].name = name = b.fresh(tensor.name)
    return name


def _with_names(
    proto: onnx.ModelProto, names: dict[str, str], original: onnx.ModelProto
) -> tuple[onnx.ModelProto, list[str]]:
    """A restored node takes the original's name where that has become free, and brings its domain."""
    taken, domains, restored = {node.name for node in proto.graph.node}, {e.domain for e in proto.opset_import}, []
    for node in (node for node in proto.graph.node if node.name in names):
        node.name = node.name if names[node.name] in taken else names[node.name]
        restored += [node.name] * (node.op_type != "Constant")
        if node.domain and node.domain not in domains:
            domains.add(node.domain)
            proto.opset_import.extend(entry for entry in original.opset_import if entry.domain == node.domain)
    return proto, restored


def counterpart(original: Original, node: onnx.NodeProto) -> onnx.NodeProto:
    """The original's node that this one was made of."""
    nearby = [other for end in sorted(original.regions_at([node.name])) for other in original.regions[end]]
    alike = [other for other in nearby if other.op_type == node.op_type and len(other.input) == len(node.input)]
    alike = [other for other in alike if other.name == node.name] or alike
    require(len(alike) == 1 and any(inputs_of(node, 1)))
    return alike[0]
