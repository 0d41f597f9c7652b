"""Runs an ONNX model in OpenVINO. It needs only NumPy and openvino."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

# Importing openvino imports its converter, which at once reports that to Intel. Neither is needed here. Older releases
# do not read the variable, so the two modules are also made impossible to import.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules.update(dict.fromkeys(["openvino_telemetry", "openvino.tools.ovc"]))  # type: ignore[arg-type]

import numpy as np  # noqa: E402
import openvino  # noqa: E402

VERSION = openvino.__version__.partition("-")[0]
CORE = openvino.Core()
# OpenVINO's names for types, and ONNX's. NumPy lacks the second group, which crosses as (type, shape, bytes).
PLAIN = {"f16": "float16", "f32": "float", "f64": "double", "boolean": "bool", "string": "string"}
PLAIN.update({f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)})
NARROW = {"bf16": "bfloat16", "f8e4m3": "float8e4m3fn", "f8e5m2": "float8e5m2", "f8e8m0": "float8e8m0"}
NARROW.update({"f4e2m1": "float4e2m1", "i4": "int4", "u4": "uint4", "u2": "uint2"})
GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
WHERE_IN_ITS_SOURCE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:\s*")


def providers() -> list[str]:
    return list(CORE.available_devices)


def _told(error: Exception) -> RuntimeError:
    return RuntimeError(" ".join(WHERE_IN_ITS_SOURCE.sub("", str(error)).split()))


def _described(name: str, port: Any) -> list[Any]:
    element, shape = port.get_element_type().get_type_name(), port.get_partial_shape()
    sizes = [size.get_length() if size.is_static else None for size in shape] if shape.rank.is_static else []
    return [name, f"tensor({PLAIN.get(element) or NARROW.get(element, 'undefined')})", sizes]


def _given(value: Any, port: Any) -> Any:
    if isinstance(value, tuple):
        tensor = openvino.Tensor(port.get_element_type(), value[1])
        tensor.data.reshape(-1).view(np.uint8)[:] = value[2]
        return tensor
    if not isinstance(value, np.ndarray):
        raise NotImplementedError("OpenVINO takes only tensors as inputs, and no sequences, maps or optionals.")
    return openvino.Tensor(value.astype(str) if value.dtype.kind == "O" else value.copy())


def _taken(tensor: Any) -> Any:
    element = tensor.element_type.get_type_name()
    if element in NARROW:
        return NARROW[element], list(tensor.shape), tensor.data.reshape(-1).view(np.uint8).copy()
    return tensor.str_data.astype(object) if element == "string" else tensor.data.copy()


def _input_names(model: Any, names: list[str]) -> list[str]:
    """OpenVINO drops an input that nothing reads. One that is only passed on may take the name of its copy."""
    known = [next((name for name in names if name in port.get_names()), None) for port in model.inputs]
    others = iter([name for name in names if name not in known])
    return [name or next(others) for name in known]


class Session:
    def __init__(self, path: str, settings: dict[str, Any]) -> None:
        try:
            model = CORE.read_model(path)
            self.inputs, self.outputs = _input_names(model, settings["inputs"]), settings["outputs"]
            self.compiled = CORE.compile_model(model, settings["provider"], settings["provider_options"])
        except RuntimeError as error:
            raise _told(error) from None

    def describe(self) -> dict[str, Any]:
        compiled = self.compiled
        layers = (layer.get_rt_info() for layer in compiled.get_runtime_model().get_ops())
        return {
            "inputs": [_described(name, compiled.input(n)) for n, name in enumerate(self.inputs)],
            "outputs": [_described(name, compiled.output(n)) for n, name in enumerate(self.outputs)],
            "kernels": [layer["originalLayersNames"].astype(str).split(",") for layer in layers],
            "precision": compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
            "group": int(compiled.get_property(GROUP)) if GROUP in compiled.get_property("SUPPORTED_PROPERTIES") else 0,
        }

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        request = self.compiled.create_infer_request()
        try:
            for n, name in enumerate(self.inputs):
                request.set_input_tensor(n, _given(feeds[name], self.compiled.input(n)))
            request.infer(share_outputs=True, decode_strings=False)
        except NotImplementedError:
            raise
        except RuntimeError as error:
            raise _told(error) from None
        return {name: _taken(request.get_output_tensor(n)) for n, name in enumerate(self.outputs)}
