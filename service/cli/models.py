"""`run` and `convert`, which work on a model without judging it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nodewise.engine.errors import InputError, writing
from nodewise.engine.report.remarks import collected_remarks, remark
from nodewise.engine.request import Options, Source
from nodewise.service.cli.arguments import InputPaths, ModelPath, require_writable
from nodewise.service.cli.exits import unwinding_on_sigterm
from nodewise.service.cli.flags import Flags, with_flags
from nodewise.service.digest import printable


@with_flags("outputs", "device")
@unwinding_on_sigterm()  # Large weights may be in a temporary file.
def run(
    model: ModelPath,
    output: Annotated[Path, Option(metavar="OUT.npz", help="Where to write the tensors.")],
    inputs: InputPaths = None,
    all_nodes: Annotated[bool, Option("--all-nodes", help="Write every node's result, not only the outputs.")] = False,
    *,
    flags: Flags,
) -> None:
    """Run a model in the engine alone."""
    require_writable([output], [model, *(inputs or ())])
    from nodewise.engine.arrays.device import choose_device
    from nodewise.engine.feeds.batches import read_batches, run_batch
    from nodewise.engine.formats.tensors import save_tensors
    from nodewise.engine.models.loading import load_model
    from nodewise.engine.models.outputs import with_outputs

    chosen = choose_device(flags["device"])
    loaded = with_outputs(load_model(Source.local(model)), flags["outputs"] or ())
    with collected_remarks() as remarks:
        remark(*loaded.graph.remarks, *filter(None, [chosen.fallback]))
        samples = read_batches(loaded, [Source.local(path) for path in inputs or ()])
    if len(samples) > 1:
        raise InputError("wrong_options", f"The input files are {len(samples)} samples, and run takes one.")
    with loaded.unchanged():
        tensors = run_batch(loaded, samples[0], chosen, all_nodes=all_nodes)
    with writing(output):
        save_tensors(output, tensors)
    for line in [
        *remarks,
        f"Wrote {len(tensors)} tensor{'s' * (len(tensors) != 1)} to {output} (engine {chosen.engine}).",
    ]:
        print(printable(line))


@with_flags("outputs", "opset")
def convert(
    model: Annotated[Path, Argument(metavar="CNTK_MODEL")],
    output: Annotated[Path, Argument(metavar="OUT.onnx")],
    inputs: InputPaths = None,
    names: Annotated[Path | None, Option(metavar="NAMES.json", help="Write each CNTK uid's ONNX name.")] = None,
    *,
    flags: Flags,
    test_data: Annotated[Path | None, Option(metavar="DIR", help="Write test_data_set folders from INPUTS.")] = None,
) -> None:
    """Convert a CNTK model to ONNX. `check` on the CNTK model proves the same conversion."""
    require_writable([output, names], [model, *(inputs or ())])
    if inputs and not test_data:
        raise InputError("wrong_options", "convert reads INPUTS only to write test data. Add --test-data DIR.")
    from nodewise.engine.arrays.device import CPU
    from nodewise.engine.cntk.convert.model import convert as convert_model
    from nodewise.engine.cntk.convert.saving import require_empty, save_model, save_test_data
    from nodewise.engine.feeds.generated.trials import generate
    from nodewise.engine.feeds.samples import read_samples
    from nodewise.engine.models.loading import load_model
    from nodewise.engine.models.outputs import with_outputs

    loaded = with_outputs(load_model(Source.local(model)), flags["outputs"] or ())
    conversion = convert_model(loaded, flags["opset"])
    remarks = [*loaded.graph.remarks, *conversion.remarks]
    if test_data:
        with writing(test_data):
            require_empty(test_data)
        sources = list(map(Source.local, inputs or ()))
        with collected_remarks() as assumed:
            samples = read_samples(loaded, sources) if sources else generate(loaded, Options(), CPU).samples[:1]
        with writing(test_data):
            save_test_data(loaded, conversion, samples, test_data)
        remarks += [*assumed, f"Wrote test data. To run it: python {test_data / 'run.py'}"]
    with writing(output):
        save_model(conversion.proto, output)
    if names:
        listing = json.dumps([asdict(name) for name in conversion.names], indent=1, ensure_ascii=False)
        with writing(names):
            names.write_text(listing + "\n", encoding="utf-8")
    for line in [*remarks, f"Wrote {output}. To prove the conversion on your data: nodewise check {model} INPUTS"]:
        print(printable(line))
