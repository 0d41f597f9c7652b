"""`expose`: a model that gives its inner tensors too, so that any runtime can dump a trace."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from nodewise.engine.request import Request, Source
from nodewise.service.api.calls import require_writable
from nodewise.service.cli.arguments import ModelPath
from nodewise.service.digest import printable
from nodewise.workers.child import Child
from nodewise.workers.task import Errand, run_errand


def expose(
    context: Context,
    model: ModelPath,
    output: Annotated[Path, Argument(metavar="OUT.onnx")],
    every: Annotated[int, Option(metavar="N", min=1, help="Expose the results of every Nth node only.")] = 1,
) -> None:
    """Write the model with its inner tensors as outputs, for a trace that `check --trace` can judge."""
    request, weights = Request(Source.local(model)), output.with_name(f"{output.name}.data")
    require_writable([output, weights], [request.model])
    with context.obj or Child() as child:
        count = run_errand(child, Errand("models.exposing:expose", request, (every, output, weights)))
    print(printable(f"Wrote {output}, with {count} inner tensor{'s' * (count != 1)} among its outputs."))
    print(printable(f"Save what your runtime gives for it, and then: nodewise check {model} INPUTS --trace FILE"))
