"""What rounding in each floating-point type can cost."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from nodewise.engine.ir.graph import DType


@dataclass(frozen=True)
class Precision:
    unit: float  # The unit roundoff: one rounding moves a value by at most this part of itself.
    largest: float
    floor: float  # What underflow can cost. Kernels may flush subnormal numbers to zero.
    # Sums of narrower types are accumulated in float32.
    sum_unit: float
    sum_largest: float
    sum_floor: float
    cuda: bool = False  # The kernel is the CUDA provider's, and some of those round more than the CPU's.

    @property
    def cuda_half(self) -> bool:
        """A CUDA kernel for float16 or bfloat16, which may keep that type between its steps."""
        return self.cuda and self.largest < self.sum_largest


@cache
def is_float(dtype: DType) -> bool:
    # NumPy does not count bfloat16 or the 8-bit types among its floats.
    return dtype.name.startswith(("float", "bfloat"))


@cache
def precision_of(dtype: DType) -> Precision:
    own = ml_dtypes.finfo(dtype)
    wide = ml_dtypes.finfo(np.float64 if dtype == np.float64 else np.float32)
    # Against a float64 kernel, our own float64 result is no better than the kernel's: both round.
    sides = 2 if dtype == np.float64 else 1
    return Precision(
        unit=sides * float(own.eps) / 2,
        largest=float(own.max),
        floor=max(float(own.smallest_subnormal), float(wide.smallest_normal)),
        sum_unit=sides * float(wide.eps) / 2,
        sum_largest=float(wide.max),
        sum_floor=float(wide.smallest_normal),
    )
