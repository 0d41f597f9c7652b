"""Walking a graph, node by node."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.ir.graph import Graph, Node, describe
from nodewise.engine.ir.values import Container, Tensor, layout

Inputs = Sequence[Tensor | None]
Step = Callable[[Node, Inputs], Sequence[Tensor | None]]


class Misfit(Exception):
    """A node's inputs do not suit it: shapes that disagree, or an index out of range."""

    def __init__(self, node: Node, inputs: Inputs, cause: Exception) -> None:
        given = ", ".join(
            f'"{name}" is {_described(tensor)}'
            for name, tensor in zip(node.inputs, inputs, strict=True)
            if tensor is not None
        )
        super().__init__(f"{str(cause).strip().rstrip('.')}. {given}.")
        self.node = node


def _described(tensor: Tensor) -> str:
    return layout(tensor.data) if isinstance(tensor.data, Container) else describe(tensor.dtype, tensor.data.shape)


def walk(
    device: Device, graph: Graph, feeds: Mapping[str, HostValue | Tensor], step: Step
) -> Iterator[tuple[Node, dict[str, Tensor]]]:
    """Take `step` at each node in turn, and yield what it made. A tensor is dropped after its last use."""
    given = {**graph.constants, **feeds}
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    values: dict[str, Tensor] = {}

    def fetch(name: str) -> Tensor | None:
        if name not in values and name in given:
            value = given[name]
            values[name] = value if isinstance(value, Tensor) else device.upload(value)
        return values.get(name)

    for node in graph.nodes:
        outputs = step(node, [fetch(name) for name in node.inputs])
        made = {name: t for name, t in zip(node.outputs, outputs, strict=False) if name and t is not None}
        values.update((name, tensor) for name, tensor in made.items() if name in last_reader)
        for name in node.inputs:
            if last_reader[name] is node:
                values.pop(name, None)
        yield node, made
