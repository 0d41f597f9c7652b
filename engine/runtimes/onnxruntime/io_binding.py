"""Giving values to an onnxruntime session, and taking them from it.

Its interface knows only NumPy's own types. The others (bfloat16, and those of 8 bits or fewer) cross as the bytes
in its buffers, so that no cast of onnxruntime's stands between a kernel and its check.
"""

import ctypes
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import OrtValue

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import Array, is_numbers

PLAIN_TYPE = re.compile(r"((seq|optional|tensor)\(|map\(\w+,)+(float|float16|double|bool|string|u?int(8|16|32|64))\)+")
DEVICE_TYPE = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
NARROW_TYPE = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)", re.IGNORECASE)


def run_session(session: Any, sample: Mapping[str, HostValue]) -> dict[str, HostValue]:
    """Each of the session's outputs that can be handed over.

    Narrow tensors need an interface that takes only arrays of numbers, so with other inputs they are left out.
    """
    types = {output.name: output.type for output in session.get_outputs()}
    narrow = [name for name, written in types.items() if NARROW_TYPE.fullmatch(written)]
    plain = [name for name, written in types.items() if PLAIN_TYPE.fullmatch(written)]
    if not narrow or not all(map(is_numbers, sample.values())):
        return _run_plain(session, plain, sample)
    tensors = [name for name in plain if types[name].startswith("tensor")]
    values = session.run_with_ort_values(narrow + tensors, {name: _given(value) for name, value in sample.items()})
    taken = {name: _taken(value) for name, value in zip(narrow + tensors, values, strict=True)}
    if len(tensors) == len(plain):
        return taken
    # That interface gives no containers. A second run does, and they belong with the first if nothing was drawn anew.
    again = _run_plain(session, plain, sample)
    repeated = all(np.array_equal(again[name], taken[name], again[name].dtype.kind == "f") for name in tensors)
    return again | taken if repeated else taken


def run_on_device(session: Any, sample: Mapping[str, HostValue], device: Device) -> dict[str, Array]:
    """As `run_session`, but the results stay on the device if it has arrays for all of them."""
    types = {output.name: DEVICE_TYPE.fullmatch(output.type) for output in session.get_outputs()}
    plain = all(is_numbers(value) and not _is_narrow(value) for value in sample.values())
    if device.adopt is None or not (plain and all(types.values())):
        return run_session(session, sample)
    binding, given = session.io_binding(), {name: _given(value) for name, value in sample.items()}
    for name, value in given.items():
        binding.bind_ortvalue_input(name, value)
    for name in types:
        binding.bind_output(name, device.buffers)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return {
        name: device.adopt(
            value, helper.tensor_dtype_to_np_dtype(value.element_type()), (value, binding, session, given)
        )
        for name, value in zip(types, binding.get_outputs(), strict=True)
    }


def _run_plain(session: Any, names: list[str], sample: Mapping[str, HostValue]) -> dict[str, HostValue]:
    feeds = {name: _given(value) if _is_narrow(value) else value for name, value in sample.items()}
    return dict(zip(names, session.run(names, feeds), strict=True)) if names else {}


def _is_narrow(value: HostValue) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _given(array: HostArray) -> Any:
    if not _is_narrow(array):
        return OrtValue.ortvalue_from_numpy(np.require(array, requirements="C"))
    packed = numpy_helper.from_array(array)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), packed.data_type)
    if value.tensor_size_in_bytes() != len(packed.raw_data):
        raise ValueError(f"onnxruntime does not pack {array.dtype} as the specification does")
    if array.size:
        ctypes.memmove(value.data_ptr(), packed.raw_data, len(packed.raw_data))
    return value


def _taken(value: Any) -> HostArray:
    if not NARROW_TYPE.fullmatch(value.data_type()):
        return np.asarray(value.numpy())
    if value.device_name().lower() != "cpu":
        raise ValueError("onnxruntime has left an output on the device")
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))
