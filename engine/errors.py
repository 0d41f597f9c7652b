"""Why a command or a job ends with no report."""

import contextlib
import errno
import traceback
from collections.abc import Iterator
from pathlib import Path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A job's record keeps only the code, so the code alone must tell whose fault an error is.
NO_VERDICT_CODES = (
    "cancelled",
    "installation",
    "internal",
    "opset_too_new",
    "out_of_memory",
    "over_limit",
    "process_died",
    "storage",
    "timeout",
    "transfer",
    "unsupported",
    "worker_lost",
)


class NodewiseError(Exception):
    """The message is for the user, and `code` is stable."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.traceback: str | None = None  # Of a fault of ours. It is text, since it may come from another process.


class InputError(NodewiseError):
    """The user's file or call is wrong. The message names the file and the cause."""


class Unsupported(NodewiseError):
    """The model may well be valid, but it needs something that the engine does not have."""

    code = "unsupported"

    def __init__(self, message: str) -> None:
        super().__init__(self.code, message)


class Died(Unsupported):
    """The check's process was killed, and onnxruntime alone does not do that to it."""

    code = "process_died"


class Endless(Unsupported):
    """A Loop has reached the limit on iterations."""

    code = "over_limit"


class NoRoom(Unsupported):
    """A disk is full."""

    code = "storage"


class BrokenInstallation(NodewiseError):
    """The message says how to mend it."""

    def __init__(self, message: str) -> None:
        super().__init__("installation", message)


def error_from(code: str, message: str, trace: str | None = None) -> NodewiseError:
    """The error that another process or a server reported."""
    error = (NodewiseError if code in NO_VERDICT_CODES else InputError)(code, message)
    error.traceback = trace
    if trace:
        error.add_note(trace)
    return error


def explained(error: Exception) -> NodewiseError:
    """Any exception, as the user is to hear of it. One that was not foreseen is never put down to the user."""
    if isinstance(error, NodewiseError):
        return error
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return NoRoom(f"Cannot store the files that nodewise makes: {error.strerror}.")
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, MemoryError):
        message = "There is not enough memory for this check. A smaller batch needs less."
        return error_from("out_of_memory", message, trace)
    message = f"nodewise itself failed, and this says nothing of the model. {type(error).__name__}: {error}"
    return error_from("internal", message, trace)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """For a place that the user chose: if it cannot be written the call is wrong, unless its disk is full."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {error.filename or path}: {error.strerror or error}."
        raise NoRoom(message) if error.errno in DISK_FULL else InputError("unwritable", message) from error
