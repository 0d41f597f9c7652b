"""Registering CNTK operators, and telling an operand's dynamic axes from its static ones."""

from collections.abc import Callable

from nodewise.engine.cntk.ops.axes import with_rank
from nodewise.engine.ir.graph import CNTK_DOMAIN, Shape
from nodewise.engine.ir.values import Array
from nodewise.engine.ops.registry import Call, Function, op


def primitive(*names: str, widen: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            op(name, domain=CNTK_DOMAIN, widen=widen)(function)
        return function

    return register


def split_shape(call: Call, index: int, x: Array) -> tuple[Shape, Shape]:
    """The dynamic and the static shape of operand `index`."""
    rank = call.node.dynamic_ranks[index]
    return x.shape[:rank], x.shape[rank:]


def with_static(call: Call, index: int, x: Array, static: Shape) -> Array:
    """Operand `index` with that static shape, and with a 1 for each dynamic axis that only other operands have."""
    dynamic, _ = split_shape(call, index, x)
    return x.reshape((*dynamic, *[1] * (max(call.node.dynamic_ranks) - len(dynamic)), *static))


def aligned(call: Call, *operands: Array) -> list[Array]:
    """Line the operands up for broadcasting: static axes at the right, and dynamic axes at the left."""
    shapes = [split_shape(call, index, x)[1] for index, x in enumerate(operands)]
    rank = max(map(len, shapes))
    return [with_static(call, index, x, with_rank(shapes[index], rank)) for index, x in enumerate(operands)]
