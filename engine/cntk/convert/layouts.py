"""How a sequence lies inside a converted model, if not as [batch, time, ...].

A recurrent kernel takes time first, and a convolution takes one leading axis. A sequence stays as the last of these
left it, through every function that works step by step, so that a run of such layers is rearranged only once.
"""

from collections.abc import Callable
from dataclasses import dataclass

from nodewise.engine.ir.graph import Shape
from nodewise.engine.ir.values import Array

# Their ONNX operators take exactly one leading axis.
FOLDING = ("Convolution", "Pooling", "Unpooling", "ROIPooling", "BatchNormalization")


@dataclass(frozen=True)
class Layout:
    time_first: bool = False
    like: str | None = None  # If the two axes are folded into one: an ONNX tensor that has them apart, in that order.

    def arranged(self, x: Array) -> Array:
        """From [batch, time, ...]."""
        x = x.swapaxes(0, 1) if self.time_first else x
        return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) if self.like else x

    def plain(self, x: Array, shape_of: Callable[[str], Shape]) -> Array:
        """As [batch, time, ...]."""
        x = x.reshape(*shape_of(self.like)[:2], *x.shape[1:]) if self.like else x
        return x.swapaxes(0, 1) if self.time_first else x


PLAIN, TIME_FIRST = Layout(), Layout(time_first=True)
