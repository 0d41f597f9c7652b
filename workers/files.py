"""Uploads and converted models on disk, each under its SHA-256. A user's file name never becomes a path."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

SHA256_PATTERN = "^[0-9a-f]{64}$"
CHUNK_BYTES = 1 << 20
INCOMING = "incoming-"


class WrongHash(Exception):
    """The bytes are not those that were announced."""


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def headroom_bytes(folder: Path) -> int:
    """The part of the disk that files leave free, so that Redis can record the end of the jobs already accepted."""
    return min(64 << 20, shutil.disk_usage(folder).total // 10)


class FileStore:
    def __init__(self, data: Path) -> None:
        self._folder = data.resolve() / "files"
        self._folder.mkdir(parents=True, exist_ok=True)

    def path(self, sha256: str) -> Path:
        if not re.fullmatch(SHA256_PATTERN, sha256):
            raise ValueError(f"{sha256!r} is no SHA-256")
        return self._folder / sha256

    def holds(self, sha256: str) -> bool:
        """Asking counts as a use, so that retention spares a file that a client is about to name."""
        try:
            os.utime(self.path(sha256))
        except FileNotFoundError:
            return False
        return True

    def room_bytes(self) -> int:
        return max(shutil.disk_usage(self._folder).free - headroom_bytes(self._folder), 0)

    def require_room(self, size: int = 1) -> None:
        if self.room_bytes() < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def add(self, chunks: Iterable[bytes], announced: str | None = None) -> str:
        """A file appears under its hash only once it is whole and on the disk."""
        digest = hashlib.sha256()
        handle, name = tempfile.mkstemp(dir=self._folder, prefix=INCOMING)
        try:
            with os.fdopen(handle, "wb") as file:
                for chunk in chunks:
                    self.require_room(len(chunk))
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(handle)
            if announced not in (None, digest.hexdigest()):
                raise WrongHash(f"The file's SHA-256 is {digest.hexdigest()}, not {announced}.")
            Path(name).replace(self.path(digest.hexdigest()))
        finally:
            Path(name).unlink(missing_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)  # Otherwise a power cut could keep the job's record and lose the file's name.
        finally:
            os.close(folder)
        return digest.hexdigest()

    def _entries(self, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._folder.iterdir():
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
