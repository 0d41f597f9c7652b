"""What a repair costs beside a check, and a float16 repair beside onnxconverter-common's auto_mixed_precision.

Run as a module, it is that peer: python -m tests.benchmark.repairs ORIGINAL INPUTS TOLERANCE OUT.
"""

import json
import sys
from functools import partial

import numpy as np
import onnx

from tests.benchmark.timing import NODEWISE, ROOT, check, medians, row, run, table

GAIN_DB = 4
SHARE_OF_ERROR = 0.75  # The float16 budget, as a share of the largest error of the whole conversion.
PEER = [sys.executable, "-m", "tests.benchmark.repairs"]
NARROW = (onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
NO_ARITHMETIC = ("Cast", "Constant", "Identity", "Shape")


def narrow_weights(path):
    return sum(np.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer if tensor.data_type in NARROW)


def wide_nodes(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    nodes = (node for node in graph.node if node.op_type not in NO_ARITHMETIC)
    return sum(types.get(node.output[0]) == onnx.TensorProto.FLOAT for node in nodes)


def _distance(report):
    return json.loads(report.read_text())["outputs"][0]["against"]


def repairs(models, scratch, repeats):
    original, inputs, report = models / "minilm.onnx", models / "minilm.npz", scratch / "report.json"
    ours, theirs = scratch / "ours.onnx", scratch / "theirs.onnx"

    def measured(model, budget_for, *peers):
        given = model, inputs, "--against", original, "--json", report
        (checking,) = medians(repeats, check(*given))
        budget = budget_for(before := _distance(report))
        fix = partial(run, [*NODEWISE, "fix", *given, *budget, "--output", ours, "--device", "cpu"])
        return (
            before,
            checking,
            medians(repeats, fix, *(partial(run, [*p, budget[-1], theirs], cwd=ROOT) for p in peers)),
        )

    def cells(model, path, found, checking):
        return (
            wide_nodes(path),
            f"{narrow_weights(path) / narrow_weights(model):.0%}",
            found,
            f"{found.seconds / checking.seconds:.1f}",
        )

    table("Repair", "Nodes in float32", "Weights still narrow", "Time", "Checks")
    model = models / "minilm_int8.onnx"
    before, checking, (found,) = measured(model, lambda before: ("--min-snr", str(before["snr_db"] + GAIN_DB)))
    row(
        f"8 bits, from {before['snr_db']:.1f} to {_distance(report)['snr_db']:.1f} dB",
        "",
        *cells(model, ours, found, checking)[1:],
    )
    model = models / "minilm_fp16.onnx"
    before, checking, (found, peer) = measured(
        model, lambda before: ("--atol", str(SHARE_OF_ERROR * before["max_abs"])), [*PEER, original, inputs]
    )
    row(f"float16, to an error of {SHARE_OF_ERROR * before['max_abs']:.2g}", *cells(model, ours, found, checking))
    row("auto_mixed_precision, to the same", *cells(model, theirs, peer, checking))


def peer(original, inputs, tolerance, output):
    from onnxconverter_common import float16
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    float16.DEFAULT_OP_BLOCK_LIST.append("Cast")  # Otherwise it writes a model that onnxruntime refuses.
    feeds = dict(np.load(inputs))
    mixed = auto_convert_mixed_precision(onnx.load(original), feeds, rtol=0, atol=float(tolerance), keep_io_types=True)
    onnx.save(mixed, output)


if __name__ == "__main__":
    peer(*sys.argv[1:])
