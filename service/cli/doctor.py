"""`doctor`: whether this installation's verdicts can be trusted."""

import json
from pathlib import Path
from typing import Annotated

import typer

from nodewise.engine.errors import writing
from nodewise.service.api.calls import require_writable
from nodewise.service.cli.arguments import RuntimePython
from nodewise.service.cli.exits import NO_VERDICT, PASS, unwinding_on_sigterm
from nodewise.service.cli.flags import Flags, job_options, with_flags
from nodewise.service.digest import printable
from nodewise.workers.examining import Examination, results_of


@with_flags("device", "runtime", "provider")
@unwinding_on_sigterm()
def doctor(
    *,
    flags: Flags,
    runtime_python: RuntimePython = None,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")] = None,
) -> None:
    """Test this installation and its device. The status is 0 if its verdicts can be trusted, and else 3."""
    require_writable([json_path], [])
    results = []
    for result in results_of(Examination(flags["device"], job_options(flags).for_engine(runtime_python).target)):
        results.append(result)
        print(printable(f"{result.status:8}{result.name}{': ' * bool(result.detail)}{result.detail}"), flush=True)
    trusted = all(result.status != "failed" for result in results)
    print(f"\nThis installation's verdicts can{'' if trusted else 'not'} be trusted.")
    if json_path:
        with writing(json_path):
            json_path.write_text(json.dumps({"trusted": trusted, "tests": results}, default=vars, indent=1) + "\n")
    raise typer.Exit(PASS if trusted else NO_VERDICT)
