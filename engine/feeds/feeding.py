"""Feeding the same data to an original and to a derived model that may lay it out differently."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.batches import batch_size, fixed_batch, piece, rows_of
from nodewise.engine.feeds.edges import pair_by_name, unpaired
from nodewise.engine.feeds.fitting import declared
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import HostArray, Port, Sample, describe, lengths_key
from nodewise.engine.ops.traits import draws
from nodewise.engine.report.remarks import remark


@dataclass(frozen=True)
class Feeding:
    original: Model
    derived: Model
    device: Device

    @cached_property
    def _ports(self) -> dict[str, Port]:
        return {port.name: port for port in self.derived.graph.inputs}

    @cached_property
    def _namesakes(self) -> list[str]:
        return [port.name for port in self.original.graph.inputs if port.name in self._ports]

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Those that either model requires. By name where the names tell, and the rest in order."""
        graph, defaults = self.original.graph, self.derived.graph.constants
        assert self.derived.proto is not None
        pairs = {name: name for name in self._namesakes if (name in graph.constants) != (name in defaults)}
        apart = {*map(lengths_key, graph.lengths), *pairs}
        ours = [port.name for port in graph.inputs if port.name not in graph.constants and port.name not in apart]
        theirs = [name for name in self._ports if name not in defaults and name not in pairs]
        pairs |= pair_by_name(graph, ours, theirs, self.derived.proto)
        left, spare = [name for name in ours if name not in pairs], unpaired(theirs, pairs)
        if len(spare) > len(left):
            problem = f'{self.derived.name} takes the input "{spare[-1]}", which {self.original.name} does not have'
            raise InputError("unpaired_input", f"{problem}, so the two cannot be fed alike.")
        return pairs | dict(zip(left, spare, strict=False))

    def inputs_in(self, sample: Sample) -> dict[str, str]:
        """With those that are optional in both models, if the sample fills them."""
        given = (name for name in self._namesakes if name in sample and name in self.derived.graph.constants)
        return {name: name for name in given} | self.inputs

    def narrower_shapes(self) -> dict[str, tuple[int | str, ...]]:
        """The original's input shapes, with the sizes that only the derived model fixes."""
        shapes = {}
        for port in () if self.original.graph.dynamic_ranks else self.original.graph.inputs:
            theirs = self._ports[self.inputs[port.name]].shape if port.name in self.inputs else None
            if theirs is not None and len(theirs) == len(ours := theirs if port.shape is None else port.shape):
                sizes = zip(ours, theirs, strict=True)
                shapes[port.name] = tuple(b if isinstance(a, str) and isinstance(b, int) else a for a, b in sizes)
        return shapes

    def with_defaults(self, sample: Sample) -> Sample:
        """The original's default stands for an input that only the derived model requires."""
        defaults = self.original.graph.constants
        return {name: defaults[name] for name in self.inputs if name in defaults} | sample

    def for_original(self, feeds: Sample) -> Sample:
        """What the derived model was fed, by the original's names and in its types."""
        types = {port.name: port.dtype for port in self.original.graph.inputs}
        return {name: feeds[target].astype(types[name]) for name, target in self.inputs.items() if target in feeds}

    def _time_first(self, name: str) -> bool:
        """CNTK's exporter puts time before the batch. Another shows that by fixing the second axis at 1."""
        shape = self._ports[self.inputs.get(name, name)].shape or ()
        exported = self.derived.proto is not None and self.derived.proto.producer_name == "CNTK"
        sequence = name in self.original.graph.lengths and lengths_key(name) not in self.inputs
        return sequence and (exported or (shape[1:2] == (1,) and shape[0] != 1))

    def _batch_axes(self) -> dict[str, int]:
        """The batch axis of each of the derived model's inputs that has one."""
        graph = self.original.graph
        batched = (name for name in self.inputs if graph.dynamic_ranks.get(name, not graph.dynamic_ranks))
        axes = {self.inputs[name]: int(self._time_first(name)) for name in batched}
        return {target: axis for target, axis in axes.items() if len(self._ports[target].shape or ()) > axis}

    def _piece_size(self) -> int | None:
        if not self.original.graph.dynamic_ranks:
            return fixed_batch(self.derived.graph) or fixed_batch(self.original.graph)
        sizes = [(self._ports[target].shape or ())[axis] for target, axis in self._batch_axes().items()]
        # A model that cannot be told the lengths of sequences gets them one at a time, with no padding.
        untold = any(
            name in self.original.graph.lengths and lengths_key(name) not in self.inputs for name in self.inputs
        )
        return next((size for size in sizes if isinstance(size, int)), 1 if untold else None)

    def pieces(self, sample: Sample) -> list[slice] | None:
        """The rows that run together. None if the batch must stay whole and the derived model be made to take it."""
        graph, size = self.original.graph, self._piece_size()
        count = batch_size(graph, sample)
        rows = rows_of(count, size)
        if (
            count
            and size
            and count != size
            and not fixed_batch(graph)
            and (len(rows) == 1 or self._mixes(sample, rows))
        ):
            return None
        return rows

    def _mixes(self, sample: Sample, rows: Sequence[slice]) -> bool:
        """Whether the original's result for some rows depends on the other rows."""
        if any(map(draws, self.original.graph.nodes)):
            return False
        try:
            whole = run_model(self.original, sample, self.device)
            parts = [run_model(self.original, piece(self.original.graph, sample, part), self.device) for part in rows]
        except (InputError, Unsupported):
            return False
        return not all(
            _is_part(alone, whole[name], part, name in self.original.graph.lengths)
            for part, results in zip(rows, parts, strict=True)
            for name, alone in results.items()
            if isinstance(alone, np.ndarray) and alone.dtype.kind in "biuf"
        )

    def relaxed(self) -> onnx.ModelProto:
        """The derived model with a free batch size."""
        assert self.derived.proto is not None
        proto, axes = onnx.ModelProto(), self._batch_axes()
        proto.CopyFrom(self.derived.proto)
        for value in proto.graph.input:
            if value.name in axes:
                value.type.tensor_type.shape.dim[axes[value.name]].dim_param = "batch"
        del proto.graph.value_info[:]
        for value in proto.graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        return proto

    def feeds(self, sample: Sample, ports: Sequence[Port]) -> Sample:
        """A sample of the original's, as the derived model with these inputs takes it."""
        feeds = {}
        for name, target in self.inputs_in(sample).items():
            port = next(port for port in ports if port.name == target)
            self._require_alike(name, port)
            if not isinstance(sample[name], np.ndarray):
                feeds[target] = sample[name]
                continue
            array = sample[name].swapaxes(0, 1) if self._time_first(name) else sample[name]
            if array.dtype != port.dtype:
                remark(f'The input "{target}" was given as {port.dtype}, where the original takes {array.dtype}.')
            feeds[target] = np.array(self._fitted(array, port), port.dtype, order="C")
        return feeds

    def _require_alike(self, name: str, port: Port) -> None:
        """Numbers are converted, but nothing makes strings of them, or a sequence of a tensor."""
        ours = next(own for own in self.original.graph.inputs if own.name == name)
        if ours.kind != port.kind or (ours.dtype.kind == "O") != (port.dtype.kind == "O"):
            problem = f"{declared(port)}, but {self.original.name} takes {declared(ours)} for it"
            raise InputError("wrong_type", f'{self.derived.name} takes "{port.name}" as {problem}.')

    def _fitted(self, array: HostArray, port: Port) -> HostArray:
        """An exporter may add axes of size 1."""
        shape = port.shape
        if shape is not None and len(shape) > array.ndim:
            extra = len(shape) - array.ndim
            array = (
                array.reshape(*array.shape, *[1] * extra) if shape[-extra:] == (1,) * extra else array[(None,) * extra]
            )
        if shape is None or (
            len(shape) == array.ndim
            and all(isinstance(a, str) or a == b for a, b in zip(shape, array.shape, strict=True))
        ):
            return array
        problem = f"{describe(port.dtype, shape)}, but {self.original.name} was given {list(array.shape)} for it"
        raise InputError("wrong_shape", f'{self.derived.name} takes "{port.name}" as {problem}.')


def _is_part(alone: HostArray, whole: HostArray, rows: slice, sequence: bool) -> bool:
    expected = whole if alone.shape == whole.shape or not whole.ndim else whole[rows]
    expected = expected[:, : alone.shape[1]] if sequence else expected
    if expected.shape != alone.shape:
        return False
    # Both come from float64 runs, so they differ by one rounding to the model's type at most.
    size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    return bool(np.allclose(alone, expected, 1e-3 if alone.dtype == np.float16 else 1e-6, 1e-9 * size, equal_nan=True))
