"""Giving one stored tensor the shape and the type of the input that it is for."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.errors import InputError
from nodewise.engine.formats.cntk_text import Stream
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.stored import Items, Stored, unreadable
from nodewise.engine.formats.tensor_table import Cells
from nodewise.engine.ir.graph import DType, Graph, HostArray, Port, describe, lengths_key
from nodewise.engine.ir.precision import is_float
from nodewise.engine.report.remarks import remark


def title_of(graph: Graph, name: str) -> str:
    return f'"{graph.labels[name]}" ({name})' if name in graph.labels else f'"{name}"'


def declared(port: Port) -> str:
    tensor = describe(port.dtype, ["..."] if port.shape is None else port.shape)
    return f"a sequence of {tensor}" if port.kind == "sequence" else tensor


def fit(model: Model, port: Port, stored: Stored) -> HostValue:
    try:
        value = stored.values.value_for(port) if isinstance(stored.values, Items) else stored.values
        if value is None:
            return None
        if isinstance(value, list) != (port.kind == "sequence"):
            raise ValueError("a sequence is given as a SequenceProto, and nothing else is")
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError("it holds sequences or maps, where tensors belong")
    except ValueError as error:
        takes = f"{model.name} takes {title_of(model.graph, port.name)} as {declared(port)}"
        raise InputError("wrong_type", f"{takes}, and {stored.file} does not suit that: {error}.") from error
    arrays = [_fit_tensor(model, port, replace(stored, values=item)) for item in items]
    return arrays if port.kind == "sequence" else arrays[0]


def _fit_tensor(model: Model, port: Port, stored: Stored) -> HostArray:
    array = _values(model, port, stored)
    title = title_of(model.graph, port.name)
    if stored.remark:
        remark(stored.remark)
    given = describe(array.dtype, array.shape) if stored.typed else str(list(array.shape))
    mismatch = f"The input {title} in {stored.file} is {given}, but {model.name} takes {declared(port)}"
    if isinstance(stored.values, Cells):
        if stored.values.table.may_be_two_columns and len(port.shape or ()) > 1 and (port.shape or ())[-1] == 2:
            doubt = "its rows may be decimal numbers, or two columns under a title"
            raise InputError("wrong_shape", f"{mismatch}, and {doubt}. Delete the title, or write numbers as 1.5.")
        array = _from_table(port, array)
    if port.name in model.timeless and array.shape[1:2] == (1,) and array.ndim == len(port.shape or ()) + 1:
        array = array[:, 0]
    if not _fits(port, array.shape):
        if not lacks_batch_axis(port, array.shape):
            raise InputError("wrong_shape", f"{mismatch}: {_wrong_shape(port, array.shape)}.")
        remark(f"The input {title} had no batch axis, so one of size 1 was added.")
        array = array[None]
    # Integers of 8 bits are nearly always pixels that are yet to be scaled. CNTK holds indices and flags as floats.
    pixels = array.dtype.kind in "iu" and array.dtype.itemsize == 1 and port.name not in model.graph.dynamic_ranks
    if pixels and is_float(port.dtype):
        raise InputError(
            "wrong_type", f"{mismatch}: the type is wrong. Scale pixels as the model was trained to see them."
        )
    try:
        converted = convert(array, port.dtype, typed=stored.typed)
    except ValueError as error:
        raise InputError("wrong_type", f"{mismatch}: {error}.") from error
    if stored.typed and array.dtype != port.dtype and array.dtype.kind in "biuf":
        remark(f"The input {title} was converted from {array.dtype} to {port.dtype}.")
    return converted


def _values(model: Model, port: Port, stored: Stored) -> HostArray:
    if isinstance(stored.values, Stream):
        return _from_stream(model, port, stored.values)
    if not isinstance(stored.values, Cells):
        return np.asarray(stored.values)
    try:
        return stored.values.read(port.dtype)
    except ValueError as error:
        column = f' in the column "{stored.name}"' if stored.name else ""
        raise unreadable(stored.file, f"taken as CSV,{column} {error}") from error


def _fits(port: Port, shape: Sequence[int]) -> bool:
    return port.shape is None or (
        len(shape) == len(port.shape)
        and all(isinstance(wanted, str) or wanted == size for wanted, size in zip(port.shape, shape, strict=True))
    )


def _with_one_more_axis(port: Port, shape: Sequence[int]) -> set[tuple[int, ...]]:
    return {wider for axis in range(len(shape) + 1) if _fits(port, wider := (*shape[:axis], 1, *shape[axis:]))}


def lacks_batch_axis(port: Port, shape: Sequence[int]) -> bool:
    return port.shape is not None and _with_one_more_axis(port, shape) == {(1, *shape)}


def _wrong_shape(port: Port, shape: tuple[int, ...]) -> str:
    if readings := sorted(_with_one_more_axis(port, shape)):
        return f"an axis is missing. Save it as {' or '.join(str(list(reading)) for reading in readings)}"
    for whole in (shape, (1, *shape)):
        if len(whole) < 4:
            continue
        axis = 1 - (len(whole) - len(shape))
        if _fits(port, (whole[0], whole[-1], *whole[1:-1])):
            return f"the data is channels-last, and the model channels-first. Use numpy.moveaxis(x, -1, {axis})"
        if _fits(port, (whole[0], *whole[2:], whole[1])):
            return f"the data is channels-first, and the model channels-last. Use numpy.moveaxis(x, {axis}, -1)"
    return "the shape is wrong"


def _from_table(port: Port, table: HostArray) -> HostArray:
    """A row is one sample or one run of the last axis. A lone row or column may be a whole sample."""
    if port.shape is None or _fits(port, table.shape):
        return table
    (rows, columns), inner = table.shape, port.shape[1:]
    if not inner:
        return table.reshape(-1 if port.shape or table.size > 1 else ()) if 1 in table.shape else table
    sizes = [size for size in inner if isinstance(size, int)]
    if len(sizes) < len(inner) or not (each := math.prod(sizes)) or table.size % each:
        return table
    plain = columns in (each, sizes[-1]) or (1 in (rows, columns) and table.size // each in (1, port.shape[0]))
    return table.reshape(-1, *sizes) if plain else table


def step_shape(model: Model, port: Port, stream: Stream) -> tuple[int | str, ...]:
    """The axes of the input that one line of CNTK text format fills."""
    return (port.shape or ("?", "?"))[1 + _has_time(model, port, stream) :]


def _has_time(model: Model, port: Port, stream: Stream) -> bool:
    if model.graph.dynamic_ranks:
        return port.name in model.graph.lengths
    shape = port.shape or ()
    return len(stream.steps) > stream.sequences or (len(shape) > 2 and isinstance(shape[1], str))


def _from_stream(model: Model, port: Port, stream: Stream) -> HostArray:
    shape, lengths = step_shape(model, port, stream), stream.lengths()
    timed, where = _has_time(model, port, stream), f'"{stream.name}" in {stream.file}'
    told = any(other.name == lengths_key(port.name) for other in model.graph.inputs)
    if lengths.max() > (1 if not timed else lengths.max() if told else lengths.min()):
        kind = "sequences of different lengths" if timed else "sequences"
        raise InputError("wrong_shape", f"{where} holds {kind}, which {title_of(model.graph, port.name)} cannot take.")
    known, free = math.prod(size for size in shape if isinstance(size, int)), sum(isinstance(s, str) for s in shape)
    width = stream.width if free else known
    if not width or not known or free > 1 or width % known:
        raise InputError("wrong_shape", f"The shape of {where} cannot be told from {declared(port)}. Give an .npz.")
    array = stream.filled(width)
    return array.reshape(*array.shape[: 1 + timed], *(size if isinstance(size, int) else -1 for size in shape))


def _beyond_exact(array: HostArray) -> bool:
    return bool((np.isfinite(array) & (abs(array) >= 2**53)).any())


def convert(array: HostArray, dtype: DType, *, typed: bool = True) -> HostArray:
    """Floats may be rounded, and so may numbers from text. Nothing may overflow, and no integer may change."""
    if array.dtype == dtype:
        return array
    if dtype.kind == "O" and array.dtype.kind in "US":
        return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
    if array.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.kind == "V":  # How numpy.save writes bfloat16.
        return array.view(dtype)
    if not typed and array.dtype.kind == "O" and array.size:
        raise ValueError(f'it holds text, such as "{array.flat[0][:30]}". Write numbers without quotes')
    if dtype.kind in "Oc" or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        raise ValueError("the type is wrong")
    if not typed and dtype.kind in "iu" and array.dtype.kind == "f" and _beyond_exact(array):
        raise ValueError("integers from 2**53 on lose digits among floats. Write every value as an integer")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if is_float(dtype) and (is_float(array.dtype) or not typed):
            changed = np.isfinite(converted) != np.isfinite(array)
        else:
            changed = (converted.astype(array.dtype) != array) | (converted.astype(float) != array.astype(float))
    if changed.any():
        raise ValueError(f"some values, such as {array[changed][0]}, do not fit that type")
    return converted
