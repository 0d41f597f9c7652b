"""Running the `nodewise` command as a user does."""

import os
import signal
import subprocess
from functools import partial

from tests.support.service import NODEWISE, PATIENCE_SECONDS

# The tests' servers are on loopback, whatever proxy this machine has.
DIRECT = {"no_proxy": "127.0.0.1"}


def nodewise(*arguments, **environment):
    environment = os.environ | DIRECT | environment
    return subprocess.run(
        [*NODEWISE, *arguments], capture_output=True, text=True, env=environment, timeout=PATIENCE_SECONDS
    )


def started(*arguments, stderr=subprocess.PIPE, **environment):
    environment = os.environ | DIRECT | environment
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits it ignored.
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    return subprocess.Popen([*NODEWISE, *arguments], **pipes, env=environment, preexec_fn=as_in_a_terminal)
