"""Walking a graph, node by node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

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
            if tensor is not None and name not in node.captures
        )
        super().__init__(f"{str(cause).strip().rstrip('.')}. {given}.")
        self.node = node


@contextmanager
def misfits(node: Node, inputs: Inputs) -> Iterator[None]:
    """Turn what an operator, or NumPy inside it, raises for unsuitable inputs or attributes into a Misfit."""
    try:
        yield
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise Misfit(node, inputs, error) from error
    except OverflowError as error:
        raise Misfit(node, inputs, ValueError("an axis, a size or a count is out of all range")) from error
    except AttributeError as error:
        if not isinstance(error.obj, Container):
            raise
        raise Misfit(node, inputs, ValueError("it needs a tensor")) from error


def _described(tensor: Tensor) -> str:
    return layout(tensor.data) if isinstance(tensor.data, Container) else describe(tensor.dtype, tensor.data.shape)


def walk_nodes(
    nodes: Sequence[Node], given: Callable[[str], Tensor | None], step: Step
) -> Iterator[tuple[Node, dict[str, Tensor]]]:
    """Take `step` at each node in turn, and yield what it made. A tensor is dropped after its last use."""
    last_reader = {name: node for node in nodes for name in node.inputs}
    values: dict[str, Tensor | None] = {"": None}
    for node in nodes:
        values.update({name: given(name) for name in node.reads if name not in values})
        outputs = step(node, [values[name] for name in node.inputs])
        made = {name: t for name, t in zip(node.outputs, outputs, strict=False) if name and t is not None}
        values.update((name, made.get(name)) for name in node.writes if name in last_reader)
        for name in node.reads:
            if last_reader.get(name) is node:
                values.pop(name, None)
        yield node, made


def walk(
    device: Device, graph: Graph, feeds: Mapping[str, HostValue | Tensor], step: Step
) -> Iterator[tuple[Node, dict[str, Tensor]]]:
    values = {**graph.constants, **feeds}

    def given(name: str) -> Tensor | None:
        if name not in values:
            return None
        return value if isinstance(value := values[name], Tensor) else device.upload(value)

    return walk_nodes(graph.nodes, given, step)
