"""Lower precision by onnxruntime's own tools."""

import contextlib
import functools
import io
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.mutation import truth
from tests.support.models import parse


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


@contextlib.contextmanager
def quietly():
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@functools.cache
def products_saturate():
    """Without VNNI, x86 kernels add pairs of products in 16 bits. onnxruntime prescribes `reduce_range` there."""
    model = parse("(uint8[4, 64] x) => (int32[4, 16] y) { y = MatMulInteger (x, w) }", w=np.full((64, 16), 127, "int8"))
    [outputs] = truth.run(model, [{"x": np.full((4, 64), 255, "uint8")}])
    return bool((outputs["y"] != 64 * 127 * 255).any())


def through_files(tool, model, **options):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(model, source)
        tool(source, target, reduce_range=products_saturate(), **options)
        return onnx.load(target)


def float16(model, calibration):
    """The inputs and outputs stay float32, so that one file of inputs serves both models."""
    return convert_float_to_float16(model, keep_io_types=True)


def dynamic(model, calibration, *, per_channel, weights):
    options = {"per_channel": per_channel, "weight_type": QuantType[weights], "extra_options": {"EnableSubgraph": True}}
    return through_files(quantization.quantize_dynamic, model, **options)


def static(model, calibration, *, form, per_channel, method, activations):
    return through_files(
        quantization.quantize_static,
        model,
        calibration_data_reader=Reader(calibration),
        calibration_providers=["CPUExecutionProvider"],
        quant_format=QuantFormat[form],
        per_channel=per_channel,
        calibrate_method=CalibrationMethod[method],
        activation_type=QuantType[activations],
    )
