"""A CNTK model to ONNX, from the user's file to the files that they asked for."""

import json
from dataclasses import asdict
from pathlib import Path

from nodewise.engine.arrays.device import CPU
from nodewise.engine.cntk.convert.model import convert as convert_model
from nodewise.engine.cntk.convert.saving import require_empty, save_model, save_test_data
from nodewise.engine.cntk.time_axis import needs_no_time_axis
from nodewise.engine.errors import writing
from nodewise.engine.feeds.generated.trials import generate
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import as_chosen
from nodewise.engine.report.remarks import collected_remarks
from nodewise.engine.request import Options, Request


def convert(request: Request, output: Path, names: Path | None, test_data: Path | None) -> list[str]:
    """Gives what the user is to be told."""
    model = as_chosen(load_model(request.model), request.options.outputs, request.options.no_time_axis)
    conversion = convert_model(model, request.options.opset)
    remarks = [*model.graph.remarks, *conversion.remarks]
    if needs_no_time_axis(model.graph):
        remarks.append("No node looks along time. With --no-time-axis the model takes [batch, ...] and no lengths.")
    if test_data:
        with writing(test_data):
            require_empty(test_data)
        with collected_remarks() as assumed:
            given, images = request.inputs, request.options.images
            samples = read_samples(model, given, images) if given else generate(model, Options(), CPU).samples[:1]
        with writing(test_data):
            save_test_data(model, conversion, samples, test_data)
        remarks += [*assumed, f"Wrote test data. To run it: python {test_data / 'run.py'}"]
    with writing(output):
        save_model(conversion.proto, output)
    if names:
        listing = json.dumps([asdict(name) for name in conversion.names], indent=1, ensure_ascii=False)
        with writing(names):
            names.write_text(listing + "\n", encoding="utf-8")
    return remarks
