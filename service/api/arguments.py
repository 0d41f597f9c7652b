"""Python's objects as the files and options that a check reads. None of the objects is changed."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, get_origin, get_type_hints

from nodewise.engine.errors import InputError
from nodewise.engine.request import Source
from nodewise.workers.options import JobOptions, first_problem, unlisted

FilePath: TypeAlias = str | PathLike[str]
PROTOBUF_BYTES = 2**31 - 2**20  # A message that is larger cannot be written.


class Proto(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


class Program(Protocol):
    """PyTorch's `ONNXProgram`."""

    @property
    def model_proto(self) -> Any: ...


class TensorLike(Protocol):
    """A NumPy array or a PyTorch tensor."""

    def __array__(self) -> Any: ...


ModelLike: TypeAlias = FilePath | bytes | Proto | Program
Tensors: TypeAlias = FilePath | Mapping[str, Any] | tuple[Any, ...] | TensorLike
Inputs: TypeAlias = Tensors | list[Any] | None


def is_from_torch(value: object, class_name: str) -> bool:
    """As isinstance, but with no need to import torch."""
    return any(kind.__name__ == class_name and kind.__module__.startswith("torch") for kind in type(value).__mro__)


def as_list(inputs: Inputs) -> list[Any]:
    return [] if inputs is None else inputs if isinstance(inputs, list) else [inputs]


def absolute(path: FilePath) -> Path:
    """The child process stays in the folder in which it was started."""
    return Path(path).expanduser().absolute()


def file_source(path: FilePath) -> Source:
    source = Source.local(Path(os.path.expanduser(path)))  # noqa: PTH111 - It does not raise for an unknown user.
    return Source(source.path.absolute(), source.name, has_neighbours=True)


def options_of(given: Mapping[str, Any]) -> JobOptions:
    from pydantic import TypeAdapter, ValidationError

    types = get_type_hints(JobOptions)
    repeatable = {name for name, kind in types.items() if get_origin(kind) is tuple}
    values = {name: (v,) if name in repeatable and isinstance(v, str) else v for name, v in given.items()}
    try:
        return TypeAdapter(JobOptions).validate_python(values, context=unlisted(values))
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InputError("wrong_options", f"{name}: {problem}.") from None


def array_of(name: str, value: object) -> Any:
    import numpy as np

    if is_from_torch(value, "Tensor"):
        from nodewise.service.api.pytorch.tensors import as_array

        return as_array(name, value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError("not_tensors", f"{name} is no array: {error}") from None
    if array.dtype.kind == "O" and not all(isinstance(item, str) for item in array.flat):
        raise InputError("not_tensors", f"{name} is a {type(value).__name__}, which holds neither numbers nor text.")
    return array.astype(str if array.dtype.kind == "O" else np.float32) if array.dtype.kind in "OV" else array


def _flattened(items: tuple[Any, ...]) -> Iterator[Any]:
    """As an exporter does with a module's arguments."""
    for item in items:
        if isinstance(item, tuple | Mapping) or (isinstance(item, list) and all(hasattr(i, "shape") for i in item)):
            yield from _flattened(tuple(item.values() if isinstance(item, Mapping) else item))
        elif item is not None:
            yield item


@dataclass
class Files:
    """Writes into `folder` what is not in a file yet."""

    folder: Path
    _count: int = 0

    def new(self, name: str) -> Source:
        self._count += 1
        (own := self.folder / str(self._count)).mkdir()
        return Source(own / name, name, has_neighbours=True)

    def model(self, role: str, given: Any) -> Source:
        if isinstance(given, str | PathLike):
            return file_source(given)
        source = self.new(role)
        if isinstance(given, bytes | bytearray | memoryview):
            source.path.write_bytes(given)
        elif is_from_torch(given, "ONNXProgram"):
            source = self.new(f"{role}.onnx")  # Its suffix tells the library which form to write.
            given.save(source.path)
        elif type(given).__name__ == "ModelProto":
            _save_proto(given, source.path)
        else:
            forms = "a path, bytes, an onnx.ModelProto or PyTorch's ONNXProgram"
            hint = " A module goes in `against`, beside its export." * is_from_torch(given, "Module")
            raise InputError("not_a_model", f"`{role}` is a {type(given).__name__}. Give {forms}.{hint}")
        return source

    def tensors(self, role: str, given: Any) -> Source:
        if isinstance(given, str | PathLike):
            return file_source(given)
        from nodewise.engine.formats.npz import write_npz

        if isinstance(given, Mapping):
            named = {str(key): array_of(f'"{key}" in {role}', value) for key, value in given.items()}
        else:
            items = _flattened(given) if isinstance(given, tuple) else [given]
            named = {f"arr_{place}": array_of(f"Item {place} of {role}", item) for place, item in enumerate(items)}
        write_npz((source := self.new(role)).path, named)
        return source

    def inputs(self, given: Inputs) -> tuple[Source, ...]:
        if not (items := as_list(given)) and given is not None:
            raise InputError("missing_input", "`inputs` is an empty list. Leave it out to have inputs generated.")
        return tuple(self.tensors(f"inputs[{n}]" if items[1:] else "inputs", item) for n, item in enumerate(items))


def _save_proto(proto: Any, path: Path) -> None:
    import onnx

    if sum(tensor.ByteSize() for tensor in proto.graph.initializer) < PROTOBUF_BYTES:
        path.write_bytes(proto.SerializeToString())
    else:  # Saving moves the weights out of the message.
        onnx.save(copy.deepcopy(proto), path, "protobuf", save_as_external_data=True, location=f"{path.name}.data")
