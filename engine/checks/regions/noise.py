"""The noise that a region really shows when it is computed in a narrow float.

A tolerance lets every rounding reach its bound, which over many nodes is far more than rounding ever does.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nodewise.engine.interpret.perturb import Keep, rounds
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.replay import Loss

# One run can be lucky, above all with few values. The others round to grids that are stretched by these factors, on
# which equal values still round alike.
STRETCHES = (1.0, 1.13, 1.29, 1.47, 1.67, 1.87)


def _run(region: Region, loss: Loss, stretch: float) -> Array | None:
    xp = region.device.xp

    def nearest(values: Array, by: float) -> Array:
        step = by * xp.maximum(xp.ldexp(loss.unit, xp.frexp(values / by)[1]), loss.floor)
        return xp.asarray(xp.rint(values / step) * step)

    def rounded(name: str, tensor: Tensor) -> Tensor:
        if not rounds(xp, tensor):
            return tensor
        values = tensor.data.astype(np.float64)
        if stretch != 1 and name not in region.varying and (nearest(values, 1) == values).all():
            return tensor  # A weight such as a scale of 1.5 is exact in any runtime.
        return Tensor(nearest(values, stretch), tensor.dtype)

    def leaf(name: str) -> Tensor | None:
        return (tensor := region.leaf(name)) and rounded(name, tensor)

    def keep(name: str) -> Keep:
        return lambda result: rounded(name, tensor_of(result))

    with np.errstate(all="ignore"):  # Inside a body, tensors go by the name of the region's end.
        return replace(region, leaf=leaf).run(keep(region.name), lambda _, name: keep(name))


def rounded_runs(region: Region, loss: Loss) -> Iterator[Array]:
    """Its last tensor, from runs in which each input, weight and result is rounded to the nearest."""
    return (found for stretch in STRETCHES if (found := _run(region, loss, stretch)) is not None)
