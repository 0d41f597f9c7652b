"""The gaps of a padded batch of sequences: the steps beyond each sequence's end."""

from collections.abc import Mapping

from nodewise.engine.ir.graph import Graph, HostArray
from nodewise.engine.ir.values import Array, ArrayModule


def inside(xp: ArrayModule, lengths: Array, width: int) -> Array:
    """[batch, width]: true at each step that is no gap."""
    return xp.arange(width) < lengths[:, None]


def filled(xp: ArrayModule, x: Array, lengths: Array, fill: float = 0) -> Array:
    real = inside(xp, lengths, x.shape[1])
    return xp.where(real.reshape(*real.shape, *[1] * (x.ndim - 2)), x, xp.full((), fill, x.dtype))


def without_gaps(xp: ArrayModule, graph: Graph, known: Mapping[str, HostArray], name: str, x: Array) -> Array:
    """The value `x` of the tensor `name`, with zeros in its gaps if it is a sequence.

    `known` holds `graph.lengths[name]`: an input, or the output of a function that makes a new sequence axis.
    """
    return filled(xp, x, xp.asarray(known[graph.lengths[name]])) if name in graph.lengths else x
