"""Taking statistics where the tensors lie. On a GPU a fused kernel takes them, and the host waits only to read them."""

import math
import threading
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.compare.statistics import Excess, Gap, excess_of, gap_of
from nodewise.engine.ir.graph import DType, HostArray
from nodewise.engine.ir.values import Array, ArrayModule

FIELDS, THREADS, UNROLL = 5, 256, 4  # The first and the last are as in reducer.cu.
MOST_BLOCKS = 1024
C_TYPES = {"float32": "float", "float64": "double", "int8": "signed char", "uint8": "unsigned char"} | {
    f"{prefix}int{bits}": f"{word} {name}"
    for prefix, word in (("", "signed"), ("u", "unsigned"))
    for bits, name in ((16, "short"), (32, "int"), (64, "long long"))
}


class Reducer:
    """Each method gives a function that tells the result. This one, for the host, has it at once."""

    def __init__(self, xp: ArrayModule) -> None:
        self.xp = xp

    def excess(self, got: Array, want: Array, bound: Array | None, floor: float = 0.0) -> Callable[[], Excess]:
        found = excess_of(self.xp, got, want, bound, floor)
        return lambda: found

    def gap(self, got: Array, ideal: Array) -> Callable[[], Gap]:
        found = gap_of(self.xp, got, ideal)
        return lambda: found

    def anywhere(self, where: Array) -> Callable[[], bool]:
        found = bool(where.any())
        return lambda: found


def source_for(got: DType, want: DType) -> str:
    text = resources.files(__package__).joinpath("reducer.cu").read_text(encoding="utf-8")
    return f"typedef {C_TYPES[got.name]} Got;\ntypedef {C_TYPES[want.name]} Want;\n{text}"


@cache
def _kernel(xp: ArrayModule, name: str, got: DType, want: DType) -> Any:
    return xp.RawKernel(source_for(got, want), name)


class DeviceReducer(Reducer):
    """Asking for one result brings all that are due to the host together."""

    def __init__(self, xp: ArrayModule) -> None:
        super().__init__(xp)
        self._due: list[Array] = []
        self._read: list[HostArray] = []
        self._lock = threading.Lock()

    def excess(self, got: Array, want: Array, bound: Array | None, floor: float = 0.0) -> Callable[[], Excess]:
        if not got.size or "c" in (got.dtype.kind, want.dtype.kind):
            return super().excess(got, want, bound, floor)
        xp, shape, exact = self.xp, got.shape, bound is None
        if not hasattr(bound, "get"):  # A number on the host.
            bound, floor = xp.zeros(1), floor + float(bound or 0.0)
        assert bound is not None
        step = int(bound.size > 1)
        bounds = xp.ascontiguousarray(xp.broadcast_to(bound, shape) if step else bound, xp.float64)
        records = self._launch("excess", got, want, bounds, np.int64(step), np.float64(floor))

        def read() -> Excess:
            ratio, place, max_abs, off, irregular = records().T
            at = np.unravel_index(int(place[ratio == ratio.max()].min()), shape)
            named = () if exact and not off.any() else tuple(map(int, at))
            return Excess(ratio.max().item(), named, max_abs.max().item(), int(off.sum()), bool(irregular.any()))

        return read

    def gap(self, got: Array, ideal: Array) -> Callable[[], Gap]:
        if not got.size or "c" in (got.dtype.kind, ideal.dtype.kind):
            return super().gap(got, ideal)
        records = self._launch("gap", got, ideal)

        def read() -> Gap:
            with np.errstate(over="ignore"):
                _, noise, signal, lost, gained = records().sum(axis=0).tolist()
            return Gap(records()[:, 0].max().item(), noise, signal, int(lost), int(gained))

        return read

    def anywhere(self, where: Array) -> Callable[[], bool]:
        if not hasattr(where, "get"):
            return super().anywhere(where)
        found = self._later(where.any().astype(self.xp.float64).reshape(1))
        return lambda: bool(found()[0])

    def _plain(self, array: Array) -> Array:
        """In a type that the kernel has, and with no gaps."""
        wider = {"float16": np.float32, "bool": np.uint8}.get(array.dtype.name, array.dtype)
        return self.xp.ascontiguousarray(array, wider)

    def _launch(self, name: str, got: Array, want: Array, *more: object) -> Callable[[], HostArray]:
        got, want = self._plain(got), self._plain(want)
        blocks = min(math.ceil(got.size / (THREADS * UNROLL)), MOST_BLOCKS)
        records = self.xp.empty(blocks * FIELDS, self.xp.float64)
        kernel = _kernel(self.xp, name, got.dtype, want.dtype)
        kernel((blocks,), (THREADS,), (got, want, *more, np.int64(got.size), records))
        found = self._later(records)
        return lambda: found().reshape(-1, FIELDS)

    def _later(self, numbers: Array) -> Callable[[], HostArray]:
        with self._lock:
            place = len(self._read) + len(self._due)
            self._due.append(numbers)

        def read() -> HostArray:
            with self._lock:
                if place >= len(self._read):
                    ends = np.cumsum([part.size for part in self._due])
                    self._read += np.split(on_host(self.xp.concatenate(self._due)), ends[:-1])
                    self._due = []
            return self._read[place]

        return read


def reducer_for(xp: ArrayModule) -> Reducer:
    return Reducer(xp) if xp is np else DeviceReducer(xp)
