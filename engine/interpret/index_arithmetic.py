"""Floats that a model computes from sizes and integers alone, only to turn them into indices or flags.

Such a result often lies exactly on a threshold: T5 finds a bucket as `int(log(2) / log(16) * 8)`. Its constants are
rounded to the model's type, so the answer that the model means is the one in that type, and not the one in float64.
"""

from collections.abc import Sequence

from onnx import TensorProto

from nodewise.engine.arrays.device import Device
from nodewise.engine.interpret.walk import Inputs, Step
from nodewise.engine.ir.graph import CNTK_DOMAIN, Graph, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Tensor, holds_numbers
from nodewise.engine.ops.traits import Trait, draws, is_product, is_quantised, traits_of

FLOAT_CODES = {code for name, code in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"}


def _decides(node: Node) -> bool:
    if Trait.DECIDES not in traits_of(node) or is_quantised(node) or node.domain == CNTK_DOMAIN:
        return False
    return node.op != "Cast" or node.attributes.get("to") not in FLOAT_CODES


def index_arithmetic(graph: Graph) -> set[Node]:
    data = {port.name for port in graph.inputs if is_float(port.dtype)}
    decided: list[str] = []
    for node in graph.nodes:
        reads_data = Trait.READS_SHAPE not in traits_of(node) and not data.isdisjoint(node.reads)
        if reads_data or draws(node) or is_product(node) or _reads_a_table(graph, node):
            data.update(node.writes)
        elif _decides(node):
            decided += node.reads
    return {node for node in graph.upstream(decided) if data.isdisjoint(node.writes)}


def _reads_a_table(graph: Graph, node: Node) -> bool:
    tables = (graph.constants[name] for name in node.reads if name in graph.constants)
    return Trait.LOOKUP in traits_of(node) and any(table.ndim > 1 for table in tables)


def in_own_types(device: Device, graph: Graph, step: Step) -> Step:
    """`step`, with the results of the graph's index arithmetic rounded as the model rounds them."""
    nodes = index_arithmetic(graph)

    def rounded(tensor: Tensor | None) -> Tensor | None:
        is_wider = tensor and holds_numbers(tensor.data) and tensor.data.dtype.kind == "f"
        return device.upload(device.download(tensor)) if tensor and is_wider else tensor

    def own(node: Node, inputs: Inputs) -> Sequence[Tensor | None]:
        return list(map(rounded, step(node, inputs))) if node in nodes else step(node, inputs)

    return own
