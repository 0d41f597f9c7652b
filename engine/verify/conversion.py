"""Proving a conversion: each CNTK function against the ONNX nodes that stand for it.

Both sides are computed in float64 from onnxruntime's values at the region's inputs: one as a CNTK function with
the CNTK file's parameters, the other as ONNX nodes with the converted ones. A difference is therefore the
converter's. That onnxruntime computes those nodes rightly is the local check's part.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.convert.model import Conversion
from engine.device import Tensor
from engine.errors import Unsupported
from engine.evaluate import Misfit, evaluate, tensor_of
from engine.graph import Graph, Node
from engine.samples import Sample
from engine.sequences import without_gaps
from engine.verify.compare import compare_result
from engine.verify.local import Judgement
from engine.verify.trace import Trace


def check_conversion(
    original: Graph, converted: Graph, conversion: Conversion, sample: Sample, trace: Trace
) -> dict[Node, Judgement]:
    """`sample` is keyed for the original."""
    nodes, targets = {node.name: node for node in converted.nodes}, conversion.targets
    judgements = {}
    for function, names in conversion.regions.items():
        try:
            region = _run_region([nodes[name] for name in names], trace)
            judgements[function] = _check_function(original, function, region, targets, sample, trace)
        except (Unsupported, Misfit) as error:
            judgements[function] = Judgement("unchecked", f"Its conversion could not be checked: {error}")
    return judgements


def _run_region(nodes: Sequence[Node], trace: Trace) -> dict[str, Tensor]:
    made: dict[str, Tensor] = {}
    for node in nodes:
        results = evaluate(trace.device, node, [made.get(name) or trace.tensor(name) for name in node.inputs])
        made.update(zip(node.outputs, map(tensor_of, results), strict=True))
    return made


def _check_function(
    original: Graph,
    function: Node,
    region: Mapping[str, Tensor],
    targets: Mapping[str, str],
    sample: Sample,
    trace: Trace,
) -> Judgement:
    device = trace.device
    inputs = [
        device.upload(original.constants[uid]) if uid in original.constants else trace.tensor(targets[uid])
        for uid in function.inputs
    ]
    for uid, result in zip(function.outputs, evaluate(device, function, inputs), strict=True):
        got = region[targets[uid]].data
        if got.shape == result.value.shape:
            got, want = (without_gaps(device.xp, original, sample, uid, x) for x in (got, result.value))
            result = replace(result, value=want)
        comparison = compare_result(device.xp, got, result)
        if comparison.failed:
            return Judgement("wrong", f'In "{targets[uid]}", {comparison.detail}.', comparison.error)
    return Judgement("ok")
