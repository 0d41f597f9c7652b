"""Operators that crop images or trade their pixels for channels. All are exact."""

from collections.abc import Sequence

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.onnx.movement import blank, ints
from nodewise.engine.ops.registry import op
from nodewise.engine.ops.sliding import resize_ends


def _channel_first(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise ValueError(f'there is no mode "{mode}"')
    return mode == "CRD"


@op("DepthToSpace", widen=False)
def depth_to_space(xp: ArrayModule, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if _channel_first(mode):
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@op("SpaceToDepth", widen=False)
def space_to_depth(xp: ArrayModule, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    blocks = blocks.transpose((0, 1, 3, 5, 2, 4) if _channel_first(mode) else (0, 3, 5, 1, 2, 4))
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)


@op("CenterCropPad", since=18, widen=False)
def center_crop_pad(xp: ArrayModule, x: Array, shape: Array, *, axes: Sequence[int] = ()) -> Array:
    ends = [(0, 0)] * x.ndim
    for axis, size in zip(axes or range(x.ndim), ints(shape), strict=True):
        growth = size - x.shape[axis]
        before = int(growth / 2)  # An odd cell is added at the end, or taken from it.
        ends[axis] = (before, growth - before)
    return resize_ends(xp, x, ends, blank(x))
