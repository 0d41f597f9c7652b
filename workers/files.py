"""Uploads and converted models on disk, each under its SHA-256. A user's file name never becomes a path."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

SHA256_PATTERN = "^[0-9a-f]{64}$"
CHUNK_BYTES = 1 << 20


class WrongHash(Exception):
    """The bytes are not those that were announced."""


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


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

    def add(self, chunks: Iterable[bytes], announced: str | None = None) -> str:
        """A file appears under its hash only once it is whole and on the disk."""
        digest = hashlib.sha256()
        handle, name = tempfile.mkstemp(dir=self._folder, prefix="incoming-")
        try:
            with os.fdopen(handle, "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(handle)
            if announced not in (None, digest.hexdigest()):
                raise WrongHash(f"The file's SHA-256 is {digest.hexdigest()}, not {announced}.")
            Path(name).replace(self.path(digest.hexdigest()))
        finally:
            Path(name).unlink(missing_ok=True)
        return digest.hexdigest()
