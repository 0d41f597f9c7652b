"""What a caller must know of a model to run its original on the same data: its inputs, and samples of them."""

from pathlib import Path
from typing import Any

from nodewise.engine.arrays.device import choose_device
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.batches import read_batches
from nodewise.engine.feeds.generated.trials import generate
from nodewise.engine.feeds.inputs import require_generable
from nodewise.engine.formats.tensors import save_tensors
from nodewise.engine.models.loading import load_model
from nodewise.engine.report.remarks import collected_remarks
from nodewise.engine.request import Request


def inputs_and_samples(request: Request, folder: Path, generating: bool) -> dict[str, Any]:
    """Writes each sample, read or generated, into `folder` as an .npz."""
    model = load_model(request.model)
    if model.proto is None:
        raise InputError("wrong_options", f"{model.name} is a CNTK model. Only an ONNX model is held to a module.")
    require_generable(model)
    with collected_remarks() as remarks:
        samples = read_batches(model, request.inputs, request.options.images) if request.inputs else []
        if generating:
            samples = generate(model, request.options, choose_device(request.options.device)).samples
    files = [folder / f"sample-{number}.npz" for number in range(len(samples))]
    for file, sample in zip(files, samples, strict=True):
        save_tensors(file, sample)
    graph = model.graph
    notes = ((value.name, entry) for value in model.proto.graph.input for entry in value.metadata_props)
    arguments = {name: entry.value for name, entry in notes if entry.key == "pkg.torch.onnx.original_node_name"}
    ports = [[p.name, p.dtype.name, p.shape, p.name in graph.constants, arguments.get(p.name)] for p in graph.inputs]
    return {"inputs": ports, "samples": list(map(str, files)), "remarks": remarks}
