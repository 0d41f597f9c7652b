"""The files of a folder, or of a zip of one. A zip is read where it lies: no member's name ever becomes a path."""

import os
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from nodewise.engine.errors import InputError
from nodewise.engine.formats.limits import MAX_MEMBERS, MAX_UNPACKED_BYTES, require_bytes, require_count
from nodewise.engine.request import Source

ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
UTF8_FLAG = 0x800
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError)


class Folder(ABC):
    """A member is known by its path from the top, with forward slashes."""

    def __init__(self, title: str) -> None:
        self.title = title

    @property
    @abstractmethod
    def members(self) -> list[str]: ...

    @abstractmethod
    def size(self, member: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, member: str) -> AbstractContextManager[IO[bytes]]: ...

    def contains(self, member: str) -> bool:
        """Whether this path, if it exists, lies inside."""
        path = PurePosixPath(member)
        return not path.is_absolute() and ".." not in path.parts and "\0" not in member

    @cached_property
    def files(self) -> list[str]:
        """The members but for hidden ones, and for what macOS adds to a zip."""
        parts = {member: member.split("/") for member in self.members}
        return sorted(m for m in parts if not any(p.startswith(".") or p == "__MACOSX" for p in parts[m]))

    def read(self, member: str, offset: int = 0, length: int | None = None) -> bytes:
        with self.open(member) as file:
            file.seek(offset)
            # With no length, a zip member that understates its size would be inflated in full.
            return file.read((self.size(member) or 0) - offset if length is None else length)


class DiskFolder(Folder):
    def __init__(self, title: str, path: Path, store: Path | None = None) -> None:
        """Links may lead into the folder itself, or into `store`."""
        super().__init__(title)
        self._path = path.resolve()
        self._roots = self._path, store or self._path

    @cached_property
    def members(self) -> list[str]:
        found: list[str] = []
        for parent, folders, names in os.walk(self._path):
            folders[:] = [name for name in folders if not name.startswith(".")]
            paths = (Path(parent, name) for name in names)
            found += [path.relative_to(self._path).as_posix() for path in paths if path.is_file()]
            require_count(self.title, len(found), MAX_MEMBERS, "files")
        return found

    def contains(self, member: str) -> bool:
        return super().contains(member) and any(
            map(Path(os.path.realpath(self._path / member)).is_relative_to, self._roots)
        )

    def real_path(self, member: str) -> Path:
        return (self._path / member).resolve()

    def size(self, member: str) -> int | None:
        with suppress(OSError):
            if (self._path / member).is_file():
                return (self._path / member).stat().st_size
        return None

    def open(self, member: str) -> IO[bytes]:
        if not self.contains(member):
            raise InputError("unreadable", f'"{member}" in {self.title} is a link to a file outside that folder.')
        return Source(self._path / member, member, has_neighbours=True).open()


class ZipFolder(Folder):
    def __init__(self, title: str, archive: zipfile.ZipFile) -> None:
        super().__init__(title)
        self._archive = archive
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
        require_count(title, len(entries), MAX_MEMBERS, "files")
        require_bytes(f"Unpacked, {title}", sum(entry.file_size for entry in entries), MAX_UNPACKED_BYTES)
        self._entries = {_path_of(entry): entry for entry in entries}
        if len(self._entries) < len(entries):
            raise InputError("bad_archive", f"{title} holds two files of one name.")
        # One member is often read in many pieces, and a compressed one is quick only going forward.
        self._last: tuple[str, IO[bytes]] | None = None

    @property
    def members(self) -> list[str]:
        return list(self._entries)

    def written_name(self, member: str) -> str:
        return self._entries[member].filename

    def size(self, member: str) -> int | None:
        entry = self._entries.get(_plain(member))
        return entry.file_size if entry else None

    @contextmanager
    def open(self, member: str) -> Iterator[IO[bytes]]:
        with self._readable(member) as entry, self._archive.open(entry) as file:
            yield file

    def read(self, member: str, offset: int = 0, length: int | None = None) -> bytes:
        with self._readable(member) as entry:
            if self._last is None or self._last[0] != member:
                self._last = member, self._archive.open(entry)
            self._last[1].seek(offset)
            return self._last[1].read(entry.file_size - offset if length is None else length)

    @contextmanager
    def _readable(self, member: str) -> Iterator[zipfile.ZipInfo]:
        entry, problem = self._entries[_plain(member)], f'Cannot unpack "{member}" from {self.title}'
        if entry.flag_bits & 1:
            raise InputError("bad_archive", f"{problem}: it is encrypted.")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others inflate without bound.
            raise InputError("bad_archive", f"{problem}: it is compressed by a method other than Deflate.")
        try:
            yield entry
        except (*ZIP_ERRORS, UnicodeDecodeError) as error:
            raise InputError("bad_archive", f"{problem}, which is damaged: {error}.") from error


def _plain(member: str) -> str:
    """Windows tools may write backslashes, and macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFC", member.replace("\\", "/").removeprefix("./"))


def _path_of(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not entry.flag_bits & UTF8_FLAG:  # macOS writes UTF-8 and does not say so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return _plain(name)


@contextmanager
def open_folder(source: Source) -> Iterator[Folder | None]:
    """None if the source is neither a folder nor a zip."""
    if source.is_folder:
        yield DiskFolder(source.name, source.path)
        return
    with source.open() as file, open_zip(source.name, file) as folder:
        yield folder


@contextmanager
def open_zip(title: str, file: IO[bytes]) -> Iterator[ZipFolder | None]:
    if file.read(4) not in ZIP_MARKS:
        yield None
        return
    try:
        archive = zipfile.ZipFile(file)
    except (*ZIP_ERRORS, ValueError) as error:
        raise InputError("bad_archive", f"{title} begins like a zip or .npz, but is cut off or damaged.") from error
    with archive:
        yield ZipFolder(title, archive)


def require_enclosed(folder: Folder) -> None:
    for member in folder.members if isinstance(folder, ZipFolder) else ():
        if not folder.contains(member):
            raise InputError("bad_archive", f'{folder.title} holds "{member}", a path that leads outside it.')
