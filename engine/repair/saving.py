"""Writing a repaired model."""

import contextlib
import copy
import os
import shutil
import tempfile
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

from nodewise.engine.errors import InputError, writing
from nodewise.engine.formats import onnx_file
from nodewise.engine.formats.folder import DiskFolder
from nodewise.engine.formats.onnx_saving import PAGE_BYTES, with_weights_in
from nodewise.engine.formats.onnx_weights import LARGE_ELEMENTS, external_files, gather_weights
from nodewise.engine.models.loading import locate
from nodewise.engine.request import Request, Source


def data_file(output: Path) -> Path:
    return output.with_name(f"{output.name}.data")


def files_of(source: Source) -> tuple[list[Path], bool]:
    """The files on the disk that a model consists of, and whether it has external data."""
    with locate(source) as (data, place):
        proto = onnx_file.parse(data, source.name)
        members = external_files(proto, source.name, place) if proto and place else []
        if place and isinstance(place.folder, DiskFolder):
            return [place.folder.real_path(member) for member in (place.member, *members)], bool(members)
    return [], bool(members)


def has_external_data(request: Request, output: Path) -> bool:
    """Refuses an output that is, or whose data file is, among the files that are read."""
    paths, is_external = files_of(request.model)
    with contextlib.suppress(InputError):  # A module's recording is no model.
        paths += files_of(request.against)[0] if request.against else []
    paths += [source.path for source in (request.model, *request.inputs, *request.companions.values())]
    for target in filter(os.path.exists, (output, data_file(output))):
        if not target.is_file():
            raise InputError("unwritable", f"Cannot write {target}: it is no ordinary file.")
        if any(os.path.exists(path) and target.samefile(path) for path in paths):  # noqa: PTH110
            raise InputError("unwritable", f"Cannot write {target}: the command already uses that file.")
    return is_external


def save(proto: onnx.ModelProto, path: Path, is_external: bool) -> None:
    """The weights go into `<path>.data` if the user's did, or if they do not fit into the model."""
    proto = copy.deepcopy(proto)
    data_file(path).unlink(missing_ok=True)
    if is_external or not gather_weights(proto):
        proto = with_weights_in(proto, data := data_file(path))
        with data.open("ab") as file:  # The weights that an edit has added, and those that were too few to be mapped.
            for tensor in (tensor for tensor in proto.graph.initializer if len(tensor.raw_data) >= LARGE_ELEMENTS):
                file.write(bytes(-file.tell() % PAGE_BYTES))
                set_external_data(tensor, data.name, file.tell(), file.write(tensor.raw_data))
                tensor.ClearField("raw_data")
    path.write_bytes(proto.SerializeToString())


def deliver(saved: Path, output: Path) -> list[str]:
    """Each file appears whole or not at all. Gives their names."""
    pairs = [(data_file(saved), data_file(output))] * data_file(saved).exists() + [(saved, output)]
    with writing(output), tempfile.TemporaryDirectory(prefix=".nodewise-", dir=output.parent) as beside:
        moves = [(Path(shutil.move(source, beside)), target) for source, target in pairs]
        for source, target in moves:
            source.replace(target)
    return [target.name for _, target in reversed(pairs)]
