"""A model in the engine alone, from the user's files to a file of tensors."""

from pathlib import Path

from nodewise.engine.arrays.device import choose_device
from nodewise.engine.errors import InputError, writing
from nodewise.engine.feeds.batches import read_batches, run_batch
from nodewise.engine.formats.tensors import save_tensors
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import as_chosen
from nodewise.engine.report.remarks import collected_remarks, remark
from nodewise.engine.report.wording import counted
from nodewise.engine.request import Request


def run(request: Request, output: Path, all_nodes: bool) -> list[str]:
    """Gives what the user is to be told. The last line says what was written."""
    device = choose_device(request.options.device)
    model = as_chosen(load_model(request.model), request.options.outputs, request.options.no_time_axis)
    with collected_remarks() as remarks:
        remark(*model.graph.remarks, *filter(None, [device.fallback]))
        samples = read_batches(model, request.inputs, request.options.images)
    if len(samples) > 1:
        raise InputError("wrong_options", f"The input files are {len(samples)} samples, and run takes one.")
    with model.unchanged():
        tensors = run_batch(model, samples[0], device, all_nodes=all_nodes)
    with writing(output):
        save_tensors(output, tensors)
    return [*remarks, f"Wrote {counted(len(tensors), 'tensor', 'tensors')} to {output} (engine {device.engine})."]
