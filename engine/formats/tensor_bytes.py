"""The binary forms of a tensor: .npy, TensorProto and safetensors."""

import math
from tokenize import TokenError
from typing import IO

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from nodewise.engine.formats.limits import require_tensor
from nodewise.engine.formats.stored import unreadable
from nodewise.engine.ir.graph import HostArray

NPY_MARK = b"\x93NUMPY"
SAFETENSORS_TYPES = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IUF" for size in (1, 2, 4, 8)},
    "BOOL": np.bool_,
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


def read_npy(file: IO[bytes], size: int, file_name: str) -> HostArray:
    npy = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which nodewise never opens. Save arrays of numbers or of str")
        require_tensor(f"The tensor in {file_name}", shape, max(dtype.itemsize, 1))
        if math.prod(shape) * dtype.itemsize > size - file.tell():
            raise ValueError(f"it is too short for its shape, {list(shape)}, so it may be cut off")
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise unreadable(file_name, error) from error
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def is_safetensors(data: bytes) -> bool:
    """It opens with its header's length in eight bytes, and the header is a JSON object."""
    return data[4:9] == b"\0\0\0\0{"


def read_safetensors(data: bytes, file_name: str) -> dict[str, HostArray]:
    import safetensors

    try:
        return {
            name: np.frombuffer(entry["data"], SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in sorted(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
        }
    except KeyError as error:
        raise unreadable(file_name, f"nodewise does not read the safetensors type {error}") from error
    except (safetensors.SafetensorError, ValueError) as error:
        raise unreadable(file_name, f"it is a safetensors file that is cut off or damaged ({error})") from error


def read_tensor_proto(data: bytes, file_name: str) -> tuple[str, HostArray] | None:
    """The tensor's name, which may be empty, and its values. None if the bytes are no TensorProto."""
    try:
        tensor = onnx.TensorProto.FromString(data)
    except DecodeError:
        return None
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    if not isinstance(tensor.name, str):
        raise unreadable(file_name, "the name of its tensor is not UTF-8")
    return tensor.name, array_of(tensor, file_name)


def array_of(tensor: onnx.TensorProto, file_name: str) -> HostArray:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise unreadable(file_name, "it keeps its values in another file. Save it with its values inside")
    try:
        if min(tensor.dims, default=0) < 0 or tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
            raise ValueError("its type or its shape is damaged")
        require_tensor(f"The tensor in {file_name}", tensor.dims, 1)
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, IndexError) as error:
        raise unreadable(file_name, f"it is no whole TensorProto ({error})") from error
