"""The `nodewise` command."""

import contextlib
import gc
import signal
import sys

from nodewise.service.cli.exits import stop_for, unwinding_on_sigterm


def _checks_here(words: list[str]) -> bool:
    """A guess, ahead of the parser. A wrong one costs only time."""
    return words[:1] == ["check"] and not any(word.startswith(("--server", "--help")) for word in words)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with contextlib.ExitStack() as stack:
            if _checks_here(sys.argv[1:]):
                from nodewise.service.cli.child import head_start

                stack.enter_context(unwinding_on_sigterm())
                stack.enter_context(head_start(sys.argv[1:]))
            from nodewise.service.cli.arguments import with_outputs_repeated
            from nodewise.service.cli.commands import app

            app(with_outputs_repeated(sys.argv[1:]), prog_name="nodewise")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:  # Python's own status for this is 1, which would say that the model failed.
        from nodewise.service.digest import printable

        stop = stop_for(error)
        print(f"nodewise: {printable(stop.message)}", file=sys.stderr)
        sys.exit(stop.status)
    finally:
        gc.freeze()  # Otherwise Python searches every module for garbage on its way out.
