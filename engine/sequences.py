"""The gaps of a padded batch of sequences: the steps beyond each sequence's end."""

from collections.abc import Mapping

from engine.device import Array, ArrayModule
from engine.graph import Graph, HostArray


def without_gaps(xp: ArrayModule, graph: Graph, sample: Mapping[str, HostArray], name: str, x: Array) -> Array:
    """The value `x` of the tensor `name`, with zeros in its gaps if it is a sequence."""
    if name not in graph.lengths:
        return x
    inside = xp.arange(x.shape[1]) < xp.asarray(sample[graph.lengths[name]])[:, None]
    return xp.where(inside.reshape(*inside.shape, *[1] * (x.ndim - 2)), x, xp.zeros_like(x))
