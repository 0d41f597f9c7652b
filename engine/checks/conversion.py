"""Proving a conversion: each CNTK function, or whole loop, against the ONNX nodes that stand for it.

Both sides are computed in float64 from onnxruntime's values at the region's inputs: one as a CNTK function with
the CNTK file's parameters, the other as ONNX nodes with the converted ones. A difference is therefore the
converter's. That onnxruntime computes those nodes rightly is the local check's part.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nodewise.engine.arrays.sequences import filled
from nodewise.engine.cntk.convert.layouts import Layout
from nodewise.engine.cntk.convert.model import Conversion
from nodewise.engine.compare.comparison import Comparison, compare, compare_result
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate, has_body
from nodewise.engine.interpret.walk import Inputs, Misfit, walk_nodes
from nodewise.engine.ir.graph import Graph, Node, Shape
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.ops.registry import Result, tensor_of
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, Requirement
from nodewise.engine.report.wording import title
from nodewise.engine.runtimes.trace import Trace


def conversion_requirements(conversion: Conversion) -> dict[Node, Requirement]:
    return {f: Requirement("conversion", f.outputs[0], tuple(names)) for f, names in conversion.regions.items()}


def check_conversion(original: Graph, converted: Graph, conversion: Conversion, trace: Trace) -> Iterator[Evidence]:
    nodes = {node.name: node for node in converted.nodes}
    source = _Original(original, conversion.targets, conversion.layouts, trace)
    for function, about in conversion_requirements(conversion).items():
        try:
            region = _run_region([nodes[name] for name in about.nodes], trace)
            difference = source.difference(function, region, conversion.absorbed.get(function, ()))
        except (Unsupported, Misfit) as error:
            yield Claim(about, f"Its conversion could not be checked: {error}")
            continue
        yield Claim(about)
        if difference:
            headline = f"The conversion of {title(function)} computes something other than CNTK does"
            advice = "This is a fault of nodewise's converter; do not use the converted model."
            yield Diagnosis("conversion", "error", about.nodes, headline, f"{difference} {advice}")


def in_cntk_layout(layouts: Mapping[str, Layout], uid: str, tensor: Tensor, trace: Trace) -> Tensor:
    """The ONNX tensor that stands for `uid`, as [batch, time, ...] if that is a sequence."""

    def shape_of(name: str) -> Shape:
        if (like := trace.tensor(name)) is None:
            raise Unsupported(f'The runtime cannot hand over "{name}".')
        return tuple(like.data.shape)

    return replace(tensor, data=layouts[uid].plain(tensor.data, shape_of)) if uid in layouts else tensor


def _run_region(nodes: Sequence[Node], trace: Trace) -> dict[str, Tensor]:
    def step(node: Node, inputs: Inputs) -> list[Tensor]:
        results = evaluate(trace.device, node, inputs, tensor_of if has_body(node) else None)
        return [_as_chosen(trace, name, result) for name, result in zip(node.outputs, results, strict=False)]

    return {name: tensor for _, made in walk_nodes(nodes, trace.tensor, step) for name, tensor in made.items()}


def _as_chosen(trace: Trace, name: str, result: Result) -> Tensor:
    """Where ONNX allows several answers, the converted model gives onnxruntime's."""
    tensor, got = tensor_of(result), trace.tensor(name)
    if got is None or got.data.shape != tensor.data.shape:
        return tensor
    if result.support is not None:
        return got
    for latitude in result.latitudes():
        tensor = replace(tensor, data=trace.device.xp.where(latitude.where, got.data, tensor.data))
    return tensor


@dataclass(frozen=True)
class _Original:
    """The CNTK side."""

    graph: Graph
    targets: Mapping[str, str]
    layouts: Mapping[str, Layout]
    trace: Trace

    def difference(self, function: Node, region: Mapping[str, Tensor], absorbed: Collection[str]) -> str | None:
        results = dict(zip(function.outputs, self._results(function, absorbed, {}), strict=False))
        # Lengths come first, since they say which steps of the other results count.
        for uid in sorted(filter(self.targets.__contains__, results), key=self.graph.lengths.__contains__):
            comparison = self._compare(
                uid, in_cntk_layout(self.layouts, uid, region[self.targets[uid]], self.trace), results
            )
            if comparison.failed:
                return f'In "{self.targets[uid]}", {comparison.detail}.'
        return None

    def _results(self, function: Node, absorbed: Collection[str], known: dict[str, Tensor | None]) -> list[Result]:
        """An operand that the converted model does not hold, or does not read here, is computed as CNTK does."""
        for uid in (uid for uid in function.inputs if uid not in known):
            if uid in self.graph.constants:
                known[uid] = self.trace.device.upload(self.graph.constants[uid])
            elif uid in self.targets and uid not in absorbed:
                tensor = self.trace.tensor(self.targets[uid])
                known[uid] = tensor and in_cntk_layout(self.layouts, uid, tensor, self.trace)
            else:
                producer = self.graph.producers[uid]
                known[uid] = tensor_of(self._results(producer, absorbed, known)[producer.outputs.index(uid)])
        return evaluate(self.trace.device, function, [known[uid] for uid in function.inputs])

    def _compare(self, uid: str, tensor: Tensor, results: Mapping[str, Result]) -> Comparison:
        xp, got, result = self.trace.device.xp, tensor.data, results[uid]
        if result.support is not None:  # Only the shape and the range of a draw can be compared.
            low, high = result.support
            result = replace(result, value=xp.full(result.value.shape, (low + high) / 2))
        if uid in self.graph.lengths and got.shape == result.value.shape:
            holder = self.graph.lengths[uid]
            lengths = self._lengths(holder, results)
            got, result = filled(xp, got, lengths), replace(result, value=filled(xp, result.value, lengths))
        if result.support is not None:
            return compare(xp, got, result.value, abs(high - low) / 2 + 1e-3 * max(abs(low), abs(high)))
        return compare_result(xp, got, result)

    def _lengths(self, holder: str, results: Mapping[str, Result]) -> Array:
        if holder in results:
            return results[holder].value
        if holder in self.targets:
            return self.trace.device.upload(self.trace.arrays[self.targets[holder]]).data
        return self._results(self.graph.producers[holder], (), {})[-1].value
