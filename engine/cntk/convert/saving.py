"""Writing a converted model, and test data for it in the layout of onnx_test_runner."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import numpy_helper

from nodewise.engine.arrays.device import CPU
from nodewise.engine.cntk.convert import runner
from nodewise.engine.cntk.convert.model import Conversion
from nodewise.engine.errors import InputError
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.run import run_model
from nodewise.engine.ir.graph import HostArray, Sample

# A protobuf message holds less than 2 GiB, and the nodes need some of that.
MOST_INLINE_BYTES = 2**31 - 2**26


def save_model(proto: onnx.ModelProto, path: Path) -> None:
    """Weights that do not fit go into `<path>.data`."""
    if sum(tensor.ByteSize() for tensor in proto.graph.initializer) <= MOST_INLINE_BYTES:
        path.write_bytes(proto.SerializeToString())
        return
    outside, data = onnx.ModelProto(), path.with_name(f"{path.name}.data")
    outside.CopyFrom(proto)
    data.unlink(missing_ok=True)  # onnx would append to it.
    onnx.save_model(outside, path, "protobuf", save_as_external_data=True, location=data.name)


def require_empty(folder: Path) -> None:
    """Data sets left by another model would be run as this one's."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError("unwritable", f"Cannot write test data to {folder}: it must be a new or empty folder.")


def save_test_data(model: Model, conversion: Conversion, samples: Sequence[Sample], folder: Path) -> None:
    """The expected outputs come from the CNTK graph itself, so a run of them tests the conversion too."""
    results = [run_model(model, sample, CPU) for sample in samples]
    folder.mkdir(parents=True, exist_ok=True)
    save_model(conversion.proto, folder / "model.onnx")
    shutil.copyfile(runner.__file__, folder / "run.py")
    graph, sources = conversion.proto.graph, {target: uid for uid, target in conversion.targets.items()}
    for number, (sample, outputs) in enumerate(zip(samples, results, strict=True)):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir()
        _save_tensors(data_set, "input", {port.name: sample[sources[port.name]] for port in graph.input})
        _save_tensors(data_set, "output", {port.name: outputs[sources[port.name]] for port in graph.output})


def _save_tensors(folder: Path, role: str, tensors: Mapping[str, HostArray]) -> None:
    for index, (name, array) in enumerate(tensors.items()):
        (folder / f"{role}_{index}.pb").write_bytes(numpy_helper.from_array(array, name).SerializeToString())
