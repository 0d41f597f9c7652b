"""A temporary folder that goes with its process, however that ends. It holds models' weights and users' inputs."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX, IN_USE = "nodewise-scratch-", "in-use"
# Its input closes when the process ends.
JANITOR = "trap '' HUP INT TERM; read _; command -p rm -rf -- \"$0\""


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform != "win32":
        import fcntl

        handle = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(handle)


def _remove_abandoned(parent: Path) -> None:
    """What is left when a janitor was killed along with its process, or the machine went down."""
    for mark in parent.glob(f"{PREFIX}*/{IN_USE}"):
        with contextlib.suppress(OSError), _locked(mark.parent):
            if mark.parent.stat().st_uid == os.getuid():
                shutil.rmtree(mark.parent)


def _guard(folder: Path, stack: contextlib.ExitStack) -> None:
    with contextlib.suppress(OSError):  # Not every file system can lock a folder.
        stack.enter_context(_locked(folder))
        (folder / IN_USE).touch()  # Only now may an open lock be taken to mean that the owner is gone.
    with contextlib.suppress(OSError):  # Nor has every container a shell.
        command, quiet = ["/bin/sh", "-c", JANITOR, str(folder)], subprocess.DEVNULL
        janitor = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={}, start_new_session=True
        )
        stack.enter_context(janitor)
        stack.callback(janitor.kill)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)


@contextlib.contextmanager
def own_temporary_folder() -> Iterator[None]:
    """Meanwhile, all that `tempfile` makes in this process lies in it."""
    before = tempfile.gettempdir()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True))
        if sys.platform != "win32":
            _remove_abandoned(Path(before))
            _guard(Path(folder), stack)
        tempfile.tempdir = folder
        stack.callback(setattr, tempfile, "tempdir", before)
        yield
