"""How a command ends."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from nodewise.engine.errors import InputError, explained

PASS, FAIL, WRONG_INPUT, NO_VERDICT = range(4)
STATUS_OF_VERDICT = {"pass": PASS, "fail": FAIL, "incomplete": NO_VERDICT}


def complain(raised: Exception) -> int:
    """Print the one message for an exception, and give the exit status."""
    from nodewise.service.digest import printable

    error = explained(raised)
    if error.traceback and os.environ.get("NODEWISE_TRACEBACK"):
        print(error.traceback, end="", file=sys.stderr)
    print(f"nodewise: {printable(str(error))}", file=sys.stderr)
    return WRONG_INPUT if isinstance(error, InputError) else NO_VERDICT


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM, with which CI systems cancel a job, then cleans up as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
