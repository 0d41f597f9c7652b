"""`--bundle` replaces what it wrote before, and nothing else."""

import pytest

from nodewise.engine.reproduce.placing import MANIFEST, place


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


OLD, NEW = {"model.onnx": "old", "data/input_1.pb": "old"}, {"model.onnx": "new", "data/input_0.pb": "new"}


def test_an_earlier_reproduction_is_replaced_and_the_notes_beside_it_stay(tmp_path):
    folder = write(place(write(tmp_path / "old", OLD), tmp_path / "test_1_kernel"), {"data/notes.txt": "mine"})
    assert place(write(tmp_path / "new", NEW), folder) == folder
    assert read(folder) == NEW | {"data/notes.txt": "mine"}


@pytest.mark.parametrize(
    ("reproduction", "own"),
    [
        (False, {"thesis.tex": "mine"}),
        (False, {"model.onnx": "mine"}),
        (False, {MANIFEST: "[1]"}),
        (True, {"model.onnx": "edited"}),
        (True, {"data/input_0.pb": "mine"}),
    ],
)
def test_a_users_files_stay_and_the_reproduction_goes_beside_them(tmp_path, reproduction, own):
    folder = tmp_path / "test_1_kernel"
    if reproduction:
        place(write(tmp_path / "old", OLD), folder)
    before = read(write(folder, own))
    for _ in range(2):
        assert place(write(tmp_path / "new", NEW), folder) == tmp_path / "test_1_kernel_2"
    assert (read(folder), read(tmp_path / "test_1_kernel_2")) == (before, NEW)


def test_a_file_or_a_link_of_that_name_is_left_alone(tmp_path):
    write(tmp_path, {"test_1_kernel": "mine"})
    (tmp_path / "test_1_kernel_2").symlink_to(place(write(tmp_path / "old", OLD), tmp_path / "kept"))
    assert place(write(tmp_path / "new", NEW), tmp_path / "test_1_kernel").name == "test_1_kernel_3"
    assert read(tmp_path / "kept") == OLD
