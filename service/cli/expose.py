"""`expose`: a model that gives its inner tensors too, so that any runtime can dump a trace."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nodewise.engine.errors import writing
from nodewise.engine.request import Source
from nodewise.service.cli.arguments import ModelPath, require_writable
from nodewise.service.cli.exits import unwinding_on_sigterm
from nodewise.service.digest import printable


@unwinding_on_sigterm()  # Large weights may be in a temporary file.
def expose(
    model: ModelPath,
    output: Annotated[Path, Argument(metavar="OUT.onnx")],
    every: Annotated[int, Option(metavar="N", min=1, help="Expose the results of every Nth node only.")] = 1,
) -> None:
    """Write the model with its inner tensors as outputs, for a trace that `check --trace` can judge."""
    weights = output.with_name(f"{output.name}.data")
    require_writable([output, weights], [model])
    from nodewise.engine.models.exposing import save_exposed
    from nodewise.engine.models.loading import load_model

    loaded = load_model(Source.local(model))
    with loaded.unchanged(), writing(output):
        count = save_exposed(loaded, every, output, weights)
    print(printable(f"Wrote {output}, with {count} inner tensor{'s' * (count != 1)} among its outputs."))
    print(printable(f"Save what your runtime gives for it, and then: nodewise check {model} INPUTS --trace FILE"))
