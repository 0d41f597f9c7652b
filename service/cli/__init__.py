"""The `nodewise` command."""

import contextlib
import gc
import os
import signal
import sys

from nodewise.service.cli.exits import complain, unwinding_on_sigterm

MEMORY_PER_FILE_BYTE = 3  # What a check soon needs: the trace, and onnxruntime's copies of the weights.
ON_MODELS = (["check"], ["fix"], ["run"], ["convert"], ["expose"])


def _works_here(words: list[str]) -> bool:
    """A guess, ahead of the parser. A wrong one costs only time."""
    return words[:1] in ON_MODELS and not any(word.startswith(("--server", "--help")) for word in words)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    words, child = sys.argv[1:], None
    try:
        with contextlib.ExitStack() as stack:
            if _works_here(words):
                stack.enter_context(unwinding_on_sigterm())
            if words[:1] in ON_MODELS:
                from nodewise.workers.scratch import own_temporary_folder

                stack.enter_context(own_temporary_folder())
            if _works_here(words):
                from nodewise.workers.child import Child

                child = stack.enter_context(Child())
                file_bytes = sum(map(os.path.getsize, filter(os.path.isfile, words)))
                child.warm_up(MEMORY_PER_FILE_BYTE * file_bytes, fork=True)
            from nodewise.service.cli.arguments import with_outputs_repeated
            from nodewise.service.cli.commands import app

            app(with_outputs_repeated(words), prog_name="nodewise", obj=child)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:  # Python's own status for this is 1, which would say that the model failed.
        sys.exit(complain(error))
    finally:
        gc.freeze()  # Otherwise Python searches every module for garbage on its way out.
