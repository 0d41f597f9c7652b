"""Reading a file or folder of tensors, whose form its content tells, and writing an .npz. See docs/files.md."""

import io
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from nodewise.engine.arrays.device import HostValue, storable
from nodewise.engine.errors import InputError
from nodewise.engine.formats import cntk_text, onnx_file, pictures
from nodewise.engine.formats.folder import Folder, ZipFolder, open_folder, open_zip, require_enclosed
from nodewise.engine.formats.foreign import HEAD_BYTES, kind_of_file, kind_of_folder
from nodewise.engine.formats.limits import MAX_TEXT_BYTES, MAX_UNPACKED_BYTES, require_bytes
from nodewise.engine.formats.npz import write_npz
from nodewise.engine.formats.pictures import Picture, Pictures
from nodewise.engine.formats.stored import TEST_DATA, Items, Stored, TensorSet, tensor_files_in, unreadable
from nodewise.engine.formats.table_layout import layout_of
from nodewise.engine.formats.tensor_bytes import NPY_MARK, is_safetensors, read_npy, read_safetensors, read_tensor_proto
from nodewise.engine.formats.tensor_json import read_json
from nodewise.engine.formats.tensor_sequences import read_sequence_proto
from nodewise.engine.formats.tensor_table import Cells, Table
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import holds_numbers
from nodewise.engine.report.wording import listed
from nodewise.engine.request import PREPROCESSOR, Source

# What numpy.savez calls an array that was given no name.
UNNAMED = "arr_0"
NUMBERED = re.compile(r"arr_([0-9]{1,6})")
# After any byte order mark, and any comments, so that these are refused as what they are.
JSON_MARK = re.compile(rb"(?:[\s\0\xef\xbb\xbf\xfe\xff]++|(?://|#)[^\n]*+|/\*(?s:.*?)\*/)*+[\[{]")
FORMS = ".npz, .npy, safetensors, TensorProto, JSON, CSV, CNTK text format, PNG or JPEG"


def load_sets(source: Source) -> list[TensorSet]:
    if source.name == PREPROCESSOR:
        return []
    with open_folder(source) as folder:
        if folder is None:
            with source.open() as file:
                sets = _file_sets(file, source.path.stat().st_size, source.name)
        else:
            sets = _folder_sets(folder)
    return [_keyed(found, source) for found in sets] if source.key else sets


def holds_test_data(source: Source) -> bool:
    with open_folder(source) as folder:
        return any(map(TEST_DATA.search, folder.files if folder else [source.name.rpartition("=")[2]]))


def _keyed(found: TensorSet, source: Source) -> TensorSet:
    """A key names a lone tensor. With several, it is taken for a part of the file's name."""
    stored = found.tensors + found.outputs
    if len(stored) != 1:
        return found
    return TensorSet(found.title, [replace(stored[0], key=source.key, key_in_doubt=source.key_in_doubt)])


def _folder_sets(folder: Folder) -> list[TensorSet]:
    if _is_npz(folder):
        return [_npz_set(folder, folder.members)]
    require_enclosed(folder)
    members = tensor_files_in(folder)
    if not members:
        kind = kind_of_folder(folder.members)
        raise unreadable(folder.title, f"it is {kind}" if kind else f"none of its files is {FORMS}")
    if all(member.lower().endswith(".npy") for member in members):
        return [_npz_set(folder, members)]
    if members[0].lower().endswith(pictures.SUFFIXES):
        return [_picture_set(folder, members)]
    sets: dict[str, list[TensorSet]] = {}
    unpacked = 0
    for member in members:
        title, data = f"{folder.title}/{member}", folder.read(member)
        with open_zip(title, io.BytesIO(data)) as inner:
            if inner and not _is_npz(inner):
                raise unreadable(title, "it is an archive inside another, and no .npz")
            unpacked += sum(inner.size(name) or 0 for name in inner.members) if inner else len(data)
            require_bytes(f"Unpacked, {folder.title}", unpacked, MAX_UNPACKED_BYTES)
            found = [_npz_set(inner, inner.members)] if inner else _file_sets(io.BytesIO(data), len(data), title)
        sets.setdefault(posixpath.dirname(title) if TEST_DATA.search(member) else title, []).extend(found)
    if not TEST_DATA.search(members[0]):
        return [one for found in sets.values() for one in found]
    return [
        TensorSet(title, [s for one in found for s in one.tensors], [s for one in found for s in one.outputs])
        for title, found in sets.items()
    ]


def _picture_set(folder: Folder, members: list[str]) -> TensorSet:
    require_bytes(folder.title, sum(folder.size(member) or 0 for member in members), MAX_UNPACKED_BYTES)
    batch = Pictures(tuple(Picture(f"{folder.title}/{member}", folder.read(member)) for member in members))
    others = [member for member in folder.files if member.lower().endswith(pictures.OTHER_SUFFIXES)]
    left_out = f"Neither PNG nor JPEG, and so left out of {folder.title}: {listed(others)}." if others else None
    return TensorSet(folder.title, [_pictures(batch, folder.title, left_out)])


def _pictures(batch: Pictures, title: str, remark: str | None = None) -> Stored:
    return Stored(batch, title, stem=_stem(title), lone=True, typed=False, shaped=False, remark=remark)


def _is_npz(folder: Folder) -> bool:
    """Its members are tensors' names, which may look like hidden files or like paths that lead outside."""
    names = folder.members
    return isinstance(folder, ZipFolder) and all(n.endswith(".npy") and "__MACOSX/" not in n for n in names)


def _npz_set(folder: Folder, members: list[str]) -> TensorSet:
    top = posixpath.commonprefix(members).rpartition("/")[0]
    tensors = []
    for member in members:
        name = (folder.written_name(member) if isinstance(folder, ZipFolder) else member)[: -len(".npy")]
        with folder.open(member) as file:
            array = read_npy(file, folder.size(member) or 0, f'{folder.title} ("{name}")')
        if numbered := NUMBERED.fullmatch(name):
            stem = _stem(folder.title) if len(members) == 1 else name
            tensors.append(Stored(array, folder.title, stem=stem, position=int(numbered[1]), lone=name == UNNAMED))
        else:
            tensors.append(Stored(array, folder.title, name, stem=member[: -len(".npy")].removeprefix(f"{top}/")))
    return TensorSet(folder.title, tensors)


def _stem(title: str) -> str:
    return posixpath.splitext(posixpath.basename(title))[0]


def _file_sets(file: IO[bytes], size: int, title: str) -> list[TensorSet]:
    require_bytes(title, size, MAX_UNPACKED_BYTES)
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if head.startswith(NPY_MARK):
        return [TensorSet(title, [Stored(read_npy(file, size, title), title, stem=_stem(title), lone=True)])]
    if head.startswith(pictures.MARKS):
        return [TensorSet(title, [_pictures(Pictures((Picture(title, file.read()),)), title)])]
    if pictures.BASE64_MARK.match(head):
        require_bytes(f"The text of {title}", size, MAX_TEXT_BYTES)
        batch, labels = pictures.read_base64_lines(file.read(), title)
        return [TensorSet(title, [_pictures(batch, title), Stored(labels, title, "labels", typed=False, shaped=False)])]
    if kind := kind_of_file(head):
        raise unreadable(title, f"it is {kind}")
    data = file.read()
    if is_safetensors(data):
        return [TensorSet(title, [Stored(array, title, name) for name, array in read_safetensors(data, title).items()])]
    if proto := read_sequence_proto(data, title) or read_tensor_proto(data, title):
        return [_proto_set(proto[0], proto[1], title)]
    if data.startswith(b"\x08"):
        model = onnx_file.parse(data, title) is not None
        raise unreadable(title, "it is an ONNX model" if model else "it is a CNTK model, or a .pb file that is cut off")
    if TEST_DATA.search(title):
        raise unreadable(title, "it is no TensorProto, SequenceProto or OptionalProto, or it is cut off")
    return [
        replace(found, tensors=[s if s.name else replace(s, stem=_stem(title), lone=True) for s in found.tensors])
        for found in _text_sets(data, title)
    ]


def _proto_set(name: str, array: HostArray | Items, title: str) -> TensorSet:
    place = TEST_DATA.search(title.rpartition("=")[2])
    if place is None:
        return TensorSet(title, [Stored(array, title, name or None, stem=_stem(title), lone=not name)])
    # With no stem: an exporter may call the first input "input_1", which is then not the one in input_1.pb.
    stored = Stored(array, title, name or None, position=int(place[2]))
    return TensorSet(title, [], [stored]) if place[1].lower() == "output" else TensorSet(title, [stored])


def _text_sets(data: bytes, title: str) -> list[TensorSet]:
    require_bytes(f"The text of {title}", len(data), MAX_TEXT_BYTES)
    if JSON_MARK.match(data):
        return read_json(data, title)
    if b"\0" in data:
        raise unreadable(title, f"it is none of {FORMS}. Text must be saved as UTF-8")
    if cntk_text.MARK.match(data):
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()  # Only comments hold more than ASCII.
        streams = cntk_text.read_streams(text, title)
        return [TensorSet(title, [Stored(stream, title, stream.name, typed=False, shaped=False) for stream in streams])]
    return [TensorSet(title, [_table(data, title)])]


def _table(data: bytes, title: str) -> Stored:
    try:
        layout = layout_of(data)
        cells = Cells(Table.of(layout))
    except ValueError as error:
        raise unreadable(title, f"taken as CSV, {error}") from error
    headed = f"{title} has headings, so it was read from line {layout.first_line}." if layout.headings else None
    return Stored(cells, title, typed=False, shaped=False, remark=headed)


def save_tensors(path: Path, tensors: Mapping[str, HostValue]) -> None:
    write_npz(path, {name: _writable(path, name, tensor) for name, tensor in tensors.items()})


def _writable(path: Path, name: str, value: HostValue) -> HostArray:
    """The format cannot name bfloat16 or the types of 8 bits or fewer. Their storage types hold their values."""
    problem = f'Cannot write "{name}" to {path.name}'
    if value is None or isinstance(value, list | dict):
        kind = "an empty optional" if value is None else "a sequence" if isinstance(value, list) else "a map"
        raise InputError("not_tensors", f"{problem}: it is {kind}, and an .npz holds only tensors.")
    array = storable(np.asarray(value))
    if holds_numbers(array):
        return array
    text = array.astype(str)
    if np.any(text.astype(object) != array):
        raise InputError("not_tensors", f"{problem}: one of its strings ends in a null character, which NumPy drops.")
    return text
