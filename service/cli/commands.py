"""The commands. Each imports what it needs only when it runs, so `--help` answers at once."""

from typing import Annotated

import typer

from nodewise.engine import __version__
from nodewise.service.cli import check, doctor, expose, fix, models, serving

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    check.check,
    fix.fix,
    models.run,
    models.convert,
    expose.expose,
    doctor.doctor,
    serving.serve,
    serving.worker,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nodewise {__version__}")
        raise typer.Exit


@app.callback()
def nodewise(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Verify ONNX and CNTK models node by node.

    Exit status: 0 pass, 1 fail, 2 wrong input or call, 3 no verdict.
    """
