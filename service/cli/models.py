"""`run` and `convert`, which work on a model without judging it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from nodewise.service.api import calls
from nodewise.service.cli.arguments import InputPaths, ModelPath, call_of
from nodewise.service.cli.flags import Flags, with_flags
from nodewise.service.digest import printable
from nodewise.workers.child import Child


@with_flags(*calls.RUN_OPTIONS)
def run(
    context: Context,
    model: ModelPath,
    output: Annotated[Path, Option(metavar="OUT.npz", help="Where to write the tensors.")],
    inputs: InputPaths = None,
    all_nodes: Annotated[bool, Option("--all-nodes", help="Write every node's result, not only the outputs.")] = False,
    *,
    flags: Flags,
) -> None:
    """Run a model in the engine alone."""
    with context.obj or Child() as child:
        lines = calls.run(child, call_of(model, inputs, flags), output, all_nodes)
    print(*map(printable, lines), sep="\n")


@with_flags(*calls.CONVERT_OPTIONS)
def convert(
    context: Context,
    model: Annotated[Path, Argument(metavar="CNTK_MODEL")],
    output: Annotated[Path, Argument(metavar="OUT.onnx")],
    inputs: InputPaths = None,
    names: Annotated[Path | None, Option(metavar="NAMES.json", help="Write each CNTK uid's ONNX name.")] = None,
    *,
    flags: Flags,
    test_data: Annotated[Path | None, Option(metavar="DIR", help="Write test_data_set folders from INPUTS.")] = None,
) -> None:
    """Convert a CNTK model to ONNX. `check` on the CNTK model proves the same conversion."""
    with context.obj or Child() as child:
        lines = calls.convert(child, call_of(model, inputs, flags), output, names, test_data)
    same = "".join(f" --outputs {name}" for name in flags["outputs"] or ()) + " --no-time-axis" * flags["no_time_axis"]
    lines.append(f"Wrote {output}. To prove the conversion on your data: nodewise check {model} INPUTS{same}")
    print(*map(printable, lines), sep="\n")
