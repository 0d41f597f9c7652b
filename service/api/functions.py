"""`nodewise.check`, `nodewise.fix`, `nodewise.run` and `nodewise.convert`, with the command's options as keywords."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodewise.engine.errors import InputError
from nodewise.engine.report.schema import Name
from nodewise.engine.request import COMPANIONS, TENSOR_FILES
from nodewise.service.api import calls, fixing
from nodewise.service.api.arguments import (
    FilePath,
    Files,
    Inputs,
    ModelLike,
    absolute,
    file_source,
    is_from_torch,
    options_of,
)
from nodewise.service.api.children import borrowed_child
from nodewise.service.api.report import Report
from nodewise.workers.child import Child

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger("nodewise")


@contextlib.contextmanager
def workplace(warm_up: bool = True) -> Iterator[tuple[Child, Files]]:
    with tempfile.TemporaryDirectory(prefix="nodewise-") as folder, borrowed_child() as child:
        if warm_up:
            child.warm_up()
        yield child, Files(Path(folder))


def call_of(child: Child, files: Files, model: ModelLike, inputs: Inputs, against: Any, **keywords: Any) -> calls.Call:
    """`keywords` are the options and the other companion files."""
    given = {role: value for role in COMPANIONS if (value := keywords.pop(role, None)) is not None}
    if isinstance(earlier := given.get("baseline"), Report):
        given["baseline"] = files.new("baseline.json").path
        earlier.save(given["baseline"])
    records_gradients = given.get("gradients") is True
    if records_gradients and (not is_from_torch(against, "Module") or "output_gradients" in given):
        raise InputError("wrong_options", "gradients=True needs a module as `against`, and no `output_gradients`.")
    if isinstance(given.get("gradients"), bool):
        del given["gradients"]
    python = keywords.pop("runtime_python", None)
    call = calls.Call(files.model("model", model), (), options_of(keywords), runtime_python=python and str(python))
    companions = {
        role: files.tensors(role, value) if role in TENSOR_FILES else file_source(value)
        for role, value in given.items()
    }
    if is_from_torch(against, "Module"):
        from nodewise.service.api.pytorch.original import recorded

        return replace(call, companions=companions | recorded(child, files, call, inputs, against, records_gradients))
    original = {} if against is None else {"against": files.model("against", against)}
    return replace(call, inputs=files.inputs(inputs), companions=companions | original)


def check(
    model: ModelLike,
    inputs: Inputs = None,
    *,
    against: Any = None,
    bundle: FilePath | None = None,
    server: str | None = None,
    label: str | None = None,
    series: str | None = None,
    webhook_url: str | None = None,
    **options: Any,
) -> Report:
    """Verify a model, as written and as deployed. A model that fails gives a report too.

    `inputs` is a dict of arrays or tensors, a tuple in the model's order, a path, or a list of those. With none, they
    are generated. `against` is the original: a model, or a `torch.nn.Module`. `expected` holds tensors that were
    recorded elsewhere, in any form that `inputs` takes. So do `gradients` and `output_gradients`, and
    `gradients=True` records the module's own. With `server`, the check runs on that service.

    Raises InputError if the call or a file is wrong, and NodewiseError if no report can be had.
    """
    with workplace(warm_up=server is None) as (child, files):
        call = call_of(child, files, model, inputs, against, **options)
        where = calls.Destination(server, label, webhook_url, series)
        folder = None if bundle is None else absolute(bundle)
        return Report(**vars(calls.check(child, call, where, folder, lambda stage, done, total: None).report))


def fix(model: ModelLike, inputs: Inputs = None, *, output: FilePath, against: Any = None, **options: Any) -> Report:
    """Write a model that passes `check` with these arguments, and give the report on it. Its `repair` lists the edits.

    If something could not be repaired, the report fails and says what.
    """
    with workplace() as (child, files):
        call = call_of(child, files, model, inputs, against, **options)
        return Report(**vars(fixing.fix(child, call, absolute(output), lambda stage, done, total: None).report))


def _only(options: dict[str, Any], function: str, taken: tuple[str, ...]) -> dict[str, Any]:
    if other := [name for name in options if name not in taken]:
        raise InputError("wrong_options", f"{other[0]}: `{function}` has no such option.")
    return options


def run(
    model: ModelLike, inputs: Inputs = None, *, all_nodes: bool = False, **options: Any
) -> "dict[str, NDArray[Any]]":
    """The outputs of a model in the engine alone, by name. With `all_nodes`, every node's result."""
    import numpy as np

    with workplace() as (child, files):
        call = call_of(child, files, model, inputs, None, **_only(options, "run", calls.RUN_OPTIONS))
        for line in calls.run(child, call, output := files.new("outputs.npz").path, all_nodes)[:-1]:
            log.warning("%s", line)
        with np.load(output) as tensors:
            return dict(tensors)


def convert(
    model: FilePath | bytes,
    output: FilePath,
    inputs: Inputs = None,
    *,
    test_data: FilePath | None = None,
    **options: Any,
) -> list[Name]:
    """Write a CNTK model as ONNX, and give each CNTK uid's ONNX name. `inputs` are for `test_data`, a folder."""
    with workplace() as (child, files):
        call = call_of(child, files, model, inputs, None, **_only(options, "convert", calls.CONVERT_OPTIONS))
        names, folder = files.new("names.json").path, None if test_data is None else absolute(test_data)
        for line in calls.convert(child, call, absolute(output), names, folder):
            log.warning("%s", line)
        return [Name(**fields) for fields in json.loads(names.read_bytes())]
