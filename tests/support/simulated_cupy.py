"""A stand-in for CuPy where there is no GPU.

It computes with NumPy, but it offers only the functions, methods and keywords that the real CuPy has, and its arrays
refuse to meet host arrays. Our own kernels run as C++. Where CuPy's source or manual gives another answer than
NumPy's, so does this. It says nothing else about CuPy's numerical results.
"""

import functools
import inspect
import operator
import re
import threading
import types

import cupy
import numpy as np

from tests.support import emulated_cuda

ONE_LAUNCH = threading.Lock()


class NotOnDevice(BaseException):
    """No Exception, so that the engine cannot take it for a misfit node."""


def on_wait(cause):
    """Called whenever the host would have to wait for a real device. A test may replace it."""


def _unless_floats(function, for_integers):
    return lambda a, b: (function if np.result_type(a, b).kind == "f" else for_integers)(a, b)


def _fmod_in_float64(a, b):
    with np.errstate(all="ignore"):
        return _astype(np.where(b == 0, 0.0, np.fmod(np.float64(a), np.float64(b))), np.result_type(a, b))


def _astype(array, dtype, *arguments, **keywords):
    """A float that does not fit an integer type saturates."""
    if array.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return array.astype(dtype, *arguments, **keywords)
    limits, wide = np.iinfo(dtype), array.astype(np.float64)
    low, high = wide <= limits.min, wide >= limits.max
    whole = np.where(low | high | np.isnan(wide), 0.0, wide).astype(dtype, *arguments, **keywords)
    whole[low], whole[high] = limits.min, limits.max
    return whole


def _take(array, indices, axis=None):
    return np.take(array, indices, axis, mode="wrap")


def _wrapped(array, index):
    """An array of indices wraps around where it is out of range."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not any(isinstance(part, np.ndarray) for part in parts):
        return index
    ranks = [0 if p is None or p is ... else p.ndim if getattr(p, "dtype", None) == np.bool_ else 1 for p in parts]
    axis = 0
    for place, (part, rank) in enumerate(zip(parts, ranks, strict=True)):
        if isinstance(part, np.ndarray) and part.dtype.kind in "iu" and axis < array.ndim and array.shape[axis]:
            parts[place] = part.astype(np.int64) % array.shape[axis]
        axis += array.ndim - sum(ranks) if part is ... else rank
    return tuple(parts)


_floor_divide = _unless_floats(lambda a, b: np.floor(np.divide(a, b)), np.floor_divide)
_remainder = _unless_floats(lambda a, b: a - _floor_divide(a, b) * b, np.remainder)
# By the names of NumPy's functions, its arrays' methods and the operators.
OTHER_ANSWERS = {
    "fmod": _unless_floats(np.fmod, _fmod_in_float64),
    **dict.fromkeys(("floor_divide", "floordiv"), _floor_divide),
    **dict.fromkeys(("remainder", "mod"), _remainder),
    "astype": _astype,
    "take": _take,
    "take_along_axis": lambda array, indices, axis: np.take_along_axis(
        array, indices % max(array.shape[axis], 1), axis
    ),
}


class DeviceArray:
    __array_ufunc__ = None  # NumPy then leaves `host + device` to our reflected operators, which refuse it.
    __hash__ = None

    def __init__(self, array):
        if array.dtype.kind not in "biufc" or array.dtype.isbuiltin == 2:
            raise NotOnDevice(f"CuPy has no arrays of {array.dtype}")
        self._array = array

    def __array__(self, *_, **__):
        raise NotOnDevice("a device array was used as a host array")

    def __array_function__(self, function, *_):
        raise NotOnDevice(f"numpy.{function.__name__} was given a device array")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(cupy.ndarray, name):
            raise NotOnDevice(f"CuPy's arrays have no {name}")
        if name in ("item", "tolist"):
            on_wait(name)
        member = getattr(self._array, name)
        return _checked(member, getattr(cupy.ndarray, name)) if callable(member) else _to_device(member)

    def get(self):
        on_wait("get")
        return self._array.copy()

    def __getitem__(self, index):
        return _to_device(self._array[_wrapped(self._array, _to_host(index))])

    def __setitem__(self, index, value):
        self._array[_wrapped(self._array, _to_host(index))] = _to_host(value)

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        on_wait("bool")
        return bool(self._array)

    def __int__(self):
        on_wait("int")
        return int(self._array)

    def __float__(self):
        on_wait("float")
        return float(self._array)


def _add_operator(name, function):
    setattr(DeviceArray, f"__{name}__", lambda *operands: _to_device(function(*map(_operand, operands))))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    _function = OTHER_ANSWERS.get(_name, getattr(operator, f"__{_name}__"))
    _add_operator(_name, _function)
    _add_operator(f"i{_name}", getattr(operator, f"__i{_name}__"))
    _add_operator(f"r{_name}", lambda a, b, function=_function: function(b, a))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    _add_operator(_name, getattr(operator, f"__{_name}__"))


def _operand(value):
    if isinstance(value, list | tuple):
        raise NotOnDevice("CuPy's elementwise functions take no lists")
    return _to_host(value)


def _to_host(value):
    if isinstance(value, np.ndarray):
        raise NotOnDevice("a host array was given to CuPy")
    if type(value) in (list, tuple):
        return type(value)(map(_to_host, value))
    return value._array if isinstance(value, DeviceArray) else value


def _to_device(value):
    if isinstance(value, list | tuple) and any(isinstance(item, np.ndarray) for item in value):
        return [_to_device(item) for item in value] if isinstance(value, list) else tuple(map(_to_device, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _require_accepted(real, name, arguments, keywords):
    try:
        if isinstance(real, cupy.ufunc):
            accepted = set(keywords) <= {"out", "dtype", "casting"}
        else:
            accepted = inspect.signature(real).bind(*arguments, **keywords) is not None
    except ValueError:  # A compiled function gives its signature only in its documentation.
        accepted = set(keywords) <= set(re.findall(r"\w+", (real.__doc__ or "").partition("\n")[0]))
    except TypeError:
        accepted = False
    if not accepted:
        raise NotOnDevice(f"CuPy's {name} does not take these arguments: {len(arguments)} and {sorted(keywords)}")


def _checked(function, real):
    def call(*arguments, **keywords):
        receiver = [function.__self__] if isinstance(getattr(function, "__self__", None), np.ndarray) else []
        _require_accepted(real, function.__name__, [*receiver, *arguments], keywords)
        if function is np.asarray and isinstance(arguments[0], np.ndarray):
            return DeviceArray(np.array(*arguments, **keywords))
        unwrap = _operand if isinstance(function, np.ufunc) else _to_host
        other = OTHER_ANSWERS.get(function.__name__)
        compute = functools.partial(other, *receiver) if other else function
        return _to_device(compute(*map(unwrap, arguments), **{key: _to_host(v) for key, v in keywords.items()}))

    if isinstance(function, np.ufunc):
        call.at = lambda *arguments: function.at(*map(_to_host, arguments))
    return call


class SimulatedModule:
    def __init__(self, host=np, real=cupy, faithful_kernels=False):
        self._host, self._real, self._faithfully = host, real, faithful_kernels

    def RawKernel(self, code, name):
        def launch(grid, block, arguments):
            with ONE_LAUNCH:
                emulated_cuda.launch(code, name, grid, block, _to_host(arguments), self._faithfully)

        return launch

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        # CuPy forwards a few names to NumPy, so being found there is enough.
        if not hasattr(self._real, name):
            raise NotOnDevice(f"{self._real.__name__} has no {name}")
        member, real = getattr(self._host, name), getattr(self._real, name)
        if isinstance(member, types.ModuleType):
            return SimulatedModule(member, real)
        return _checked(member, real) if callable(member) and not isinstance(member, type) else member


def adopt(value, dtype, owner):
    """What a view of onnxruntime's buffer is on a GPU."""
    assert value.numpy().dtype == dtype
    return DeviceArray(value.numpy().copy())
