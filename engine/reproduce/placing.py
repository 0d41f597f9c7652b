"""Putting a reproduction into the user's folder, where it replaces only what nodewise itself wrote."""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

MANIFEST = ".nodewise.json"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_in(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in found}


def _replaceable(folder: Path, names: set[str]) -> list[Path] | None:
    """The files of an earlier reproduction. None if there is none, or if the new one would touch anything else."""
    if not os.path.lexists(folder):
        return []
    try:
        written = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return [] if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()) else None
    present = _files_in(folder)
    ours = {n for n, path in present.items() if n in written and not path.is_symlink() and _sha256(path) == written[n]}
    needed = {*written, *names, *(name.partition("/")[0] for name in names)}
    if folder.is_symlink() or needed & (present.keys() - ours - {MANIFEST}):
        return None
    return [present[name] for name in ours]


def place(draft: Path, wanted: Path) -> Path:
    """Copy the draft to `wanted` or, if that is the user's own, to the first free name with a number after it."""
    files = _files_in(draft)
    files.pop(MANIFEST, None)
    folder, copies = wanted, itertools.count(2)
    while (old := _replaceable(folder, set(files))) is None:
        folder = wanted.with_name(f"{wanted.name}_{next(copies)}")
    for path in old:
        path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps({name: _sha256(path) for name, path in files.items()}), "utf-8")
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    return folder
