"""Where an input has its channels, its height and its width."""

import math
from dataclasses import dataclass

from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Port, lengths_key
from nodewise.engine.ir.precision import is_float

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels.
LEAST_FLAT_SIDE = 8


@dataclass(frozen=True)
class Frame:
    channels: int
    height: int | None  # None if it is free.
    width: int | None
    lead: int  # The axes before a picture's own: the batch, and perhaps time.
    channels_last: bool = False
    own_axes: int = 3  # 2 with no axis for the channels, and 1 for a vector.


def frame_of(model: Model, port: Port) -> Frame | None:
    """None if a picture does not suit the input."""
    if port.kind != "tensor" or not (is_float(port.dtype) or port.dtype.kind in "iu"):
        return None
    if port.shape is None:
        return Frame(3, None, None, 1)
    lead = model.graph.dynamic_ranks.get(port.name, _leading_axes(model, port.name, port.shape))
    if any(isinstance(size, int) and size != 1 for size in port.shape[1:lead]):
        return None
    axes = port.shape[lead:]
    sizes = [size if isinstance(size, int) else None for size in axes]
    if len(axes) == 3:
        only_last_is_free = sizes[2] is None and None not in sizes[:2]
        last = sizes[0] not in MODES and (sizes[2] in MODES or only_last_is_free or "channel" in str(axes[2]).lower())
        channels, (height, width) = sizes[2 if last else 0], sizes[:2] if last else sizes[1:]
        return Frame(channels or 3, height, width, lead, last) if channels in (None, *MODES) else None
    if len(axes) == 2 and is_float(port.dtype):
        return Frame(1, sizes[0], sizes[1], lead, own_axes=2)
    for channels in (1, 3) if len(axes) == 1 and sizes[0] and is_float(port.dtype) else ():
        side = math.isqrt(sizes[0] // channels) if sizes[0] else 0
        if side >= LEAST_FLAT_SIDE and channels * side**2 == sizes[0]:
            return Frame(channels, side, side, lead, own_axes=1)
    return None


def _leading_axes(model: Model, name: str, shape: tuple[int | str, ...]) -> int:
    if any(port.name == lengths_key(name) for port in model.graph.inputs):
        return 2
    if len(shape) == 3 and (shape[0] == 3 or shape[2] in (3, 4)):
        return 0
    if len(shape) == 2 and all(isinstance(size, int) and size >= LEAST_FLAT_SIDE for size in shape):
        return 0
    return max(len(shape) - 3, min(len(shape) - 1, 1))
