"""Leaving a session's results on the device that the engine computes on."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper
from onnxruntime import OrtValue

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.ir.values import Array, is_numbers

DEVICE_TYPE = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")


def run_on_device(session: Any, sample: Mapping[str, HostValue], device: Device) -> dict[str, Array] | None:
    """None, with no run, unless the device has arrays for all the inputs and results."""
    types = {output.name: DEVICE_TYPE.fullmatch(output.type) for output in session.get_outputs()}
    plain = all(is_numbers(value) and value.dtype.isbuiltin != 2 for value in sample.values())
    if device.adopt is None or not (plain and all(types.values())):
        return None
    binding = session.io_binding()
    given = {name: OrtValue.ortvalue_from_numpy(np.require(value, requirements="C")) for name, value in sample.items()}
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
