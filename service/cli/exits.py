"""How a command ends."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator

from nodewise.engine.errors import InputError, Unsupported, unexpected

PASS, FAIL, WRONG_INPUT, NO_VERDICT = range(4)
STATUS_OF_VERDICT = {"pass": PASS, "fail": FAIL, "incomplete": NO_VERDICT}


class Stop(Exception):
    """The command ends with one message and no report."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)  # With both, it can be sent from one process to another.
        self.status, self.message = status, message


def stop_for(error: Exception) -> Stop:
    match error:
        case Stop():
            return error
        case InputError():
            return Stop(WRONG_INPUT, str(error))
        case OSError():
            return Stop(WRONG_INPUT, f"Cannot write {error.filename or 'the result'}: {error.strerror}.")
        case Unsupported():
            return Stop(NO_VERDICT, str(error))
    if os.environ.get("NODEWISE_TRACEBACK"):
        traceback.print_exception(error)
    return Stop(NO_VERDICT, unexpected(error)[1])


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM, with which CI systems cancel a job, then cleans up as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
