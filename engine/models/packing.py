"""Making one file, fit to upload, of a source that is several."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from nodewise.engine.formats import onnx_file
from nodewise.engine.formats.folder import DiskFolder, Folder
from nodewise.engine.formats.onnx_weights import Place, external_files
from nodewise.engine.formats.stored import tensor_files_in
from nodewise.engine.models.loading import MARKS, models_in, place_on_disk
from nodewise.engine.request import PREPROCESSOR, Source


def single_file(source: Source, scratch_folder: Path) -> Source:
    """A model with external data, or a folder, as a zip under the same name. Any other source is returned as it is.

    The zip holds only what nodewise would read, and its bytes depend on nothing but those files' names and contents.
    """
    if source.is_folder:
        folder = DiskFolder(source.name, source.path)
        models = models_in(folder)
        weights = (name for model in models for name in _weights(folder.read(model), Place(folder, model)))
        # Beside a model, JSON and safetensors are its settings and its weights in another form.
        tensors = (m for m in tensor_files_in(folder) if not (models and m.endswith((".json", ".safetensors"))))
        settings = (m for m in folder.files if models and m.rpartition("/")[2] == PREPROCESSOR)
        members = {*models, *weights, *tensors, *settings}
        return _zipped(folder, {member: member for member in members}, scratch_folder)
    with source.open() as file:
        data = file.read(1)
        if not source.has_neighbours or not data.startswith(MARKS):
            return source
        data += file.read()
    place = place_on_disk(source)
    if not (beside := _weights(data, place)):
        return source
    # Inside a zip, the suffix tells the model from its data.
    inner = place.member if place.member.lower().endswith(".onnx") else f"{place.member}.onnx"
    return _zipped(place.folder, {inner.lstrip("."): place.member} | {m: m for m in beside}, scratch_folder)


def _weights(data: bytes, place: Place) -> Iterable[str]:
    proto = onnx_file.parse(data, place.folder.title)
    return [] if proto is None else external_files(proto, place.folder.title, place)


def _zipped(folder: Folder, members: dict[str, str], scratch_folder: Path) -> Source:
    """`members` gives, for each name in the zip, the file in the folder."""
    with (
        tempfile.NamedTemporaryFile(dir=scratch_folder, suffix=".zip", delete=False) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, member in sorted(members.items()):
            entry = zipfile.ZipInfo(name)  # Dated 1980.
            entry.create_system = 0
            with folder.open(member) as original, archive.open(entry, "w", force_zip64=True) as copy:
                shutil.copyfileobj(original, copy)
    return Source(Path(file.name), folder.title)
