"""Models in folders and zips, and packing them for an upload."""

import hashlib
import os
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from nodewise.engine.errors import InputError
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.packing import single_file
from nodewise.engine.request import Source
from tests.support.models import CNTK, TINY, TINY_INPUTS

DATA = "größe.data"


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "my model").mkdir()
    onnx.save(onnx.load(TINY), path / "M.ONNX", "protobuf", save_as_external_data=True, location=DATA, size_threshold=0)
    return path


def upload(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return Source(path, "m.zip")


def assert_is_tiny(source):
    got, want = (load_model(s).graph.constants for s in (source, Source.local(TINY)))
    np.testing.assert_equal(got, want)


def test_the_hash_covers_external_data_as_the_manual_says(tmp_path):
    def sha256(data):
        return hashlib.sha256(data).hexdigest()

    path = tmp_path / "m.onnx"
    onnx.save(onnx.load(TINY), path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    first, *others = sorted(set(tmp_path.iterdir()) - {path})
    (tmp_path / "notes.txt").write_text("no part of the model")
    listed = "".join(f"{sha256(file.read_bytes())}\n" for file in (path, first, *others))
    assert (load_model(Source.local(path)).sha256, bool(others)) == (sha256(listed.encode()), True)
    others[-1].write_bytes(others[-1].read_bytes()[::-1])
    assert load_model(Source.local(path)).sha256 != sha256(listed.encode())
    alone = upload(tmp_path / "up", {"m.onnx": TINY.read_bytes()})
    assert load_model(alone).sha256 == load_model(Source.local(TINY)).sha256 == sha256(TINY.read_bytes())


def test_a_folder_is_read_as_the_model_in_it(folder):
    assert_is_tiny(Source.local(folder))


@pytest.mark.parametrize("top", ["", "./", "my model/", "my model\\"])
def test_a_zip_of_the_folder_is_read_as_the_model_in_it(folder, tmp_path, top):
    members = {top + path.name: path.read_bytes() for path in folder.iterdir()}
    assert_is_tiny(upload(tmp_path / "up", members | {top + "README.md": "Hello"}))


def test_a_zip_as_macos_makes_it_is_read(folder, tmp_path):
    written = unicodedata.normalize("NFD", DATA).encode()
    stand_in = "x" * len(written)  # zipfile would flag the name as UTF-8, which macOS does not.
    members = {"m/": "", "m/M.ONNX": (folder / "M.ONNX").read_bytes(), f"m/{stand_in}": (folder / DATA).read_bytes()}
    source = upload(tmp_path / "up", members | {"__MACOSX/m/._M.ONNX": "\0\5", "m/.DS_Store": "\0"})
    source.path.write_bytes(source.path.read_bytes().replace(stand_in.encode(), written))
    assert_is_tiny(source)


def test_a_model_of_any_name_is_found_in_a_zip(tmp_path):
    members = {"net.bin": (CNTK / "convnet/model.cntk").read_bytes(), "net.cntk": "command = train"}
    assert load_model(upload(tmp_path / "up", members)).format == "cntk-v2"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a.onnx": "", "b.onnx": ""}, "holds 2 models: a.onnx, b.onnx"),
        ({"notes.txt": "hello"}, "none of the files in it"),
        ({"m.onnx": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"archive/data.pkl": ""}, "PyTorch"),
        ({"m/saved_model.pb": ""}, "TensorFlow"),
        ({"m.onnx": TINY.read_bytes(), "../x": ""}, "leads outside"),
        ({"m.onnx": TINY.read_bytes(), "/x": ""}, "leads outside"),
    ],
)
def test_a_zip_without_one_sound_model_is_refused(tmp_path, members, cause):
    with pytest.raises(InputError, match=cause):
        load_model(upload(tmp_path / "up", members))


@pytest.mark.parametrize("way", ["../{name}", "..\\{name}", "a/../../{name}", "{path}"])
def test_a_zipped_model_reaches_no_file_outside_the_zip(folder, way):
    proto = onnx.load(folder / "M.ONNX", "protobuf", load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = way.format(name=DATA, path=folder / DATA)
    (folder / "uploads").mkdir()
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(upload(folder / "uploads/up", {"m.onnx": proto.SerializeToString()}))


def test_a_model_and_its_data_may_be_links_into_one_store(folder, tmp_path):
    (store := tmp_path / "blobs").mkdir()
    for number, name in enumerate(("M.ONNX", DATA)):
        (folder / name).symlink_to((folder / name).rename(store / str(number)))
    assert_is_tiny(Source.local(folder / "M.ONNX"))
    assert_is_tiny(single_file(Source.local(folder / "M.ONNX"), tmp_path))


def test_a_link_out_of_the_folder_is_neither_read_nor_packed(folder, tmp_path):
    (folder / DATA).symlink_to(shutil.move(folder / DATA, tmp_path))
    for act in (load_model, lambda source: single_file(source, tmp_path)):
        with pytest.raises(InputError, match="outside the model's folder"):
            act(Source.local(folder / "M.ONNX"))


@pytest.mark.parametrize(
    ("data", "cause"), [(b"1234", "may be cut off"), (b"version https://git-lfs.github.com/spec/v1", "Git LFS")]
)
def test_a_data_file_that_is_not_whole_is_named(folder, data, cause):
    (folder / DATA).write_bytes(data)
    with pytest.raises(InputError, match=f"{DATA}.*{cause}"):
        load_model(Source.local(folder / "M.ONNX"))


@pytest.mark.parametrize("part", ["M.ONNX", ""])
def test_packing_takes_only_what_is_read_and_always_gives_the_same_bytes(folder, tmp_path, part):
    (folder / "private.json").write_text("not for upload")
    source = Source.local(folder / part)
    first = single_file(source, tmp_path)
    os.utime(folder / DATA, (0, 0))
    assert single_file(source, tmp_path).path.read_bytes() == first.path.read_bytes()
    assert zipfile.ZipFile(first.path).namelist() == ["M.ONNX", DATA]
    assert (first.name, load_model(first).sha256) == (source.name, load_model(source).sha256)
    assert_is_tiny(first)


@pytest.mark.parametrize("path", [TINY, TINY_INPUTS, CNTK / "convnet/model.cntk"])
def test_a_source_that_is_one_file_is_not_packed(tmp_path, path):
    assert single_file(Source.local(path), tmp_path) == Source.local(path)


def test_a_name_before_a_file_keys_it_unless_a_file_has_that_whole_name(tmp_path):
    keyed = Source.local(Path(f"/conv/in:0={TINY_INPUTS}"))
    assert (keyed.path, keyed.name, keyed.key) == (TINY_INPUTS, "/conv/in:0=tiny.npz", "/conv/in:0")
    assert Source(tmp_path / "upload", keyed.name).key == keyed.key
    assert Source.local(shutil.copy(TINY_INPUTS, tmp_path / "lr=0.1.npz")).key is None
