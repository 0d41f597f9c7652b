"""Opening a model: a file, or a folder or zip that holds one. Its bytes tell its format; its name does not."""

import hashlib
import mmap
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from nodewise.engine.arrays.mapped import stamp_of
from nodewise.engine.cntk import v1 as cntk_v1
from nodewise.engine.cntk.v2 import dictionary as cntk_dictionary
from nodewise.engine.cntk.v2 import reader as cntk_v2
from nodewise.engine.errors import InputError
from nodewise.engine.formats import onnx_file
from nodewise.engine.formats.folder import DiskFolder, Folder, open_folder, require_enclosed
from nodewise.engine.formats.foreign import HEAD_BYTES, kind_of_file, kind_of_folder
from nodewise.engine.formats.limits import MAX_CONFIG_BYTES, MAX_NODES, MAX_UNPACKED_BYTES, require_bytes, require_count
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_text import mend_text
from nodewise.engine.formats.onnx_weights import Place, external_files, lean_copy, mapped_files
from nodewise.engine.models.validation import validate
from nodewise.engine.request import EXPORTS, PREPROCESSOR, Source, preprocessor_beside

# Both protobuf formats open with field 1, a version number.
MARKS = (b"\x08", cntk_dictionary.PREFIX, cntk_v1.MARK)


def load_model(source: Source) -> Model:
    with locate(source) as (data, place), ThreadPoolExecutor(1) as pool:
        digest = pool.submit(hashlib.sha256, data)
        model, data_files = _read(data, source.name, place)
        digests = [_file_sha256(place.folder, member) for member in data_files] if place else []
        model = replace(model, sha256=_combined(digest.result().hexdigest(), digests))
        model = replace(model, preprocessor=_preprocessor(source, place))
    require_count(source.name, len(model.graph.nodes), MAX_NODES, "nodes")
    return model


def _preprocessor(source: Source, place: Place | None) -> bytes | None:
    if place and not isinstance(place.folder, DiskFolder):
        inner = posixpath.dirname(place.member)
        folders = [inner, *[posixpath.dirname(inner)] * (posixpath.basename(inner) == EXPORTS)]
        members = (posixpath.join(folder, PREPROCESSOR) for folder in folders)
        return next((place.folder.read(m, 0, MAX_CONFIG_BYTES) for m in members if place.folder.size(m)), None)
    beside = place and preprocessor_beside(source.path / place.member if source.is_folder else source.path)
    if not beside:
        return None
    with Source.local(beside).open() as file:
        return file.read(MAX_CONFIG_BYTES)


def _file_sha256(folder: Folder, member: str) -> str:
    digest = hashlib.sha256()
    with folder.open(member) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _combined(own: str, external: list[str]) -> str:
    """docs/report.md tells users how to repeat this."""
    lines = "".join(f"{digest}\n" for digest in (own, *external))
    return hashlib.sha256(lines.encode()).hexdigest() if external else own


@contextmanager
def locate(source: Source) -> Iterator[tuple[memoryview, Place | None]]:
    """The bytes of the model's file, and where it lies if it may refer to files beside it."""
    with open_folder(source) as folder:
        if folder is not None:
            member = _only_model(folder)
            yield memoryview(folder.read(member)), Place(folder, member)
            return
    with source.open() as file:
        require_bytes(source.name, size := source.path.stat().st_size, MAX_UNPACKED_BYTES)
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else file.read())
    yield data, place_on_disk(source) if source.has_neighbours else None


def place_on_disk(source: Source) -> Place:
    """In Hugging Face's cache, a model and its data are both links into one other folder."""
    path = source.path
    return Place(DiskFolder(source.name, path.parent, path.resolve().parent), path.name)


def models_in(folder: Folder) -> list[str]:
    """Only where no file is called .onnx are the others looked into."""
    named = [member for member in folder.files if member.lower().endswith(".onnx")]
    return named or [m for m in folder.files if folder.read(m, 0, 64).startswith(MARKS) and _is_model(folder.read(m))]


def _is_model(data: bytes) -> bool:
    if data.startswith(cntk_v1.MARK) or onnx_file.parse(data, "A model") is not None:
        return True
    try:
        return cntk_dictionary.parse(data, "") is not None
    except InputError:  # A trainer's state, which lies beside its model.
        return False


def _only_model(folder: Folder) -> str:
    require_enclosed(folder)
    found = models_in(folder)
    if len(found) > 1:
        listed = ", ".join(found[:10])
        raise InputError("not_a_model", f"{folder.title} holds {len(found)} models: {listed}. Give one of them.")
    if not found:
        tensors = folder.members and all(member.endswith(".npy") for member in folder.members)
        kind = "a file of tensors" if tensors else kind_of_folder(folder.members)
        raise _no_model(folder.title, f"it is {kind}" if kind else "none of the files in it is one")
    if kind := kind_of_file(folder.read(found[0], 0, HEAD_BYTES)):
        raise _no_model(folder.title, f'its "{found[0]}" is {kind}')
    return found[0]


def _read(whole: memoryview, name: str, place: Place | None) -> tuple[Model, list[str]]:
    """The model without its hash, and the files of its external data in order."""
    if whole[: len(cntk_v1.MARK)] == cntk_v1.MARK:
        return Model(name, "cntk-v1", "", cntk_v1.read_graph(bytes(whole), name)), []
    if (proto := onnx_file.parse(whole, name)) is not None:
        data_files = external_files(proto, name, place) if place else []
        proto, weights_file = lean_copy(proto, name, place)
        mend_text(proto)
        stamps = {path: stamp_of(path) for path in mapped_files(proto)}
        graph = onnx_file.read_graph(proto, name)
        validate(proto, graph, name)
        return Model(name, "onnx", "", graph, proto, weights_file=weights_file, stamps=stamps), data_files
    data = bytes(whole)
    if kind := kind_of_file(data):
        raise _no_model(name, f"the file is {kind}")
    if (dictionary := cntk_dictionary.parse(data, name)) is not None:
        return Model(name, "cntk-v2", "", cntk_v2.read_graph(dictionary, name)), []
    if data.startswith(MARKS):
        raise _no_model(name, "it begins like one, so it may be cut off or damaged")
    if data.startswith(b"\x93NUMPY") or data[8:10] == b'{"':
        raise _no_model(name, "it is a file of tensors or weights (.npy or safetensors), with no graph")
    raise _no_model(name, f"it begins with {data[:24]!r}")


def _no_model(name: str, cause: str) -> InputError:
    return InputError("not_a_model", f"{name} is not an ONNX or CNTK model: {cause}.")
