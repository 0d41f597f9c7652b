"""Uploads and converted models on disk, each under its SHA-256. A user's file name never becomes a path."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

SHA256_PATTERN = "^[0-9a-f]{64}$"
CHUNK_BYTES = 1 << 20
INCOMING = "incoming-"
NOT_HELD = "The service holds no file with the hash"


class WrongHash(Exception):
    """The bytes are not those that were announced."""


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def headroom_bytes(folder: Path) -> int:
    """The part of the disk that files leave free, so that Redis can record the end of the jobs already accepted."""
    return min(64 << 20, shutil.disk_usage(folder).total // 10)


def private_folder(folder: Path) -> Path:
    """One that other users of the machine cannot enter, even if an earlier release made it."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(PermissionError):  # A volume that the operator owns, and shares on purpose.
        folder.chmod(0o700)
    return folder


class FileStore:
    def __init__(self, data: Path) -> None:
        self.folder = private_folder(data.resolve() / "files")
        self._mark, self._marked = data.resolve() / "front-end", False

    def mark_as_served(self) -> None:
        self._marked = True
        with contextlib.suppress(OSError):  # The disk is full, and the service is to start all the same.
            self._mark.touch()

    @property
    def served(self) -> bool:
        """Whether a front end keeps its uploads here. Any other folder holds a worker's copies."""
        return self._marked or self._mark.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Held from the decision to remove a file until it is gone, and to store one or look for one."""
        import fcntl  # The command imports this module on Windows too.

        handle = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield
        finally:
            os.close(handle)

    def path(self, sha256: str) -> Path:
        if not re.fullmatch(SHA256_PATTERN, sha256):
            raise ValueError(f"{sha256!r} is no SHA-256")
        return self.folder / sha256

    def holds(self, sha256: str) -> bool:
        """Asking counts as a use, so that retention spares a file that a client is about to name."""
        try:
            with self.locked():
                os.utime(self.path(sha256))
        except FileNotFoundError:
            return False
        return True

    def room_bytes(self) -> int:
        return max(shutil.disk_usage(self.folder).free - headroom_bytes(self.folder), 0)

    def require_room(self, size: int = 1) -> None:
        if self.room_bytes() < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def add(
        self, chunks: Iterable[bytes], announced: str | None = None, reserve: Callable[[str], object] | None = None
    ) -> str:
        with Incoming(self) as incoming:
            for chunk in chunks:
                incoming.write(chunk)
            return incoming.keep(announced, reserve)

    def _entries(self, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.iterdir():
            if re.match(pattern, path.name):
                with contextlib.suppress(FileNotFoundError):
                    yield path, path.stat()

    def sizes(self) -> dict[str, int]:
        return {path.name: status.st_size for path, status in self._entries(SHA256_PATTERN)}

    def _drop(self, pattern: str, idle_seconds: float, but: Container[str] = ()) -> None:
        for path, status in self._entries(pattern):
            if path.name not in but and status.st_mtime < time.time() - idle_seconds:
                path.unlink(missing_ok=True)

    def drop_all_but(self, needed: Container[str], idle_seconds: float) -> None:
        self._drop(SHA256_PATTERN, idle_seconds, needed)

    def drop_unfinished(self, idle_seconds: float) -> None:
        """What a process was writing when it was killed."""
        self._drop(INCOMING, idle_seconds)


class Incoming:
    """A file that is arriving. It appears under its hash only once it is whole and on the disk."""

    def __init__(self, files: FileStore) -> None:
        handle, name = tempfile.mkstemp(dir=files.folder, prefix=INCOMING)
        self._files, self._digest = files, hashlib.sha256()
        self._file, self._path = os.fdopen(handle, "wb"), Path(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()

    def write(self, chunk: bytes) -> None:
        self._files.require_room(len(chunk))
        self._digest.update(chunk)
        self._file.write(chunk)
        self._file.flush()  # By its time, a slow upload is told from one that was abandoned.

    def keep(self, announced: str | None = None, reserve: Callable[[str], object] | None = None) -> str:
        if announced not in (None, sha256 := self._digest.hexdigest()):
            raise WrongHash(f"The file's SHA-256 is {sha256}, not {announced}.")
        os.fsync(self._file.fileno())
        if reserve:
            reserve(sha256)
        with self._files.locked():
            self._path.replace(self._files.path(sha256))
        folder = os.open(self._files.folder, os.O_RDONLY)
        try:
            os.fsync(folder)  # Otherwise a power cut could keep the job's record and lose the file's name.
        finally:
            os.close(folder)
        return sha256
