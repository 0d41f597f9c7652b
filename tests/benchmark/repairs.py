"""What a repair costs beside a check, and a float16 repair beside onnxconverter-common's auto_mixed_precision.

Run as a module, it is that peer: python -m tests.benchmark.repairs ORIGINAL INPUTS TOLERANCE OUT.
"""

import json
import signal
import sys
from functools import partial

import numpy as np
import onnx

from tests.benchmark.timing import NODEWISE, ROOT, check, medians, row, run, table
from tests.support.models import noise, parse, write_case

GAIN_DB = 4
PEER_SECONDS = 600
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


def seeded_pair(folder):
    """Eight blocks of a norm and an MLP, of which two have weights that are subnormal in float16."""
    from onnxconverter_common.float16 import convert_float_to_float16

    block = """[square#] s# = Mul (x#, x#)  [mean#] m# = ReduceMean <axes = [-1]> (s#)  [root#] r# = Sqrt (m#)
        [norm#] n# = Div (x#, r#)  [up#] u# = MatMul (n#, a#)  [act#] t# = Tanh (u#)  [down#] d# = MatMul (t#, b#)
        [sum#] x@ = Add (n#, d#) """
    body = "".join(block.replace("#", str(n)).replace("@", str(n + 1)) for n in range(8))
    weights = {f"{w}{n}": noise(128, 128, seed=2 * n + (w == "b")) / 11 for n in range(8) for w in "ab"}
    for n in (2, 5):
        weights[f"a{n}"], weights[f"b{n}"] = weights[f"a{n}"] / 2e4, weights[f"b{n}"] * 2e4
    proto = parse(f"(float[n, 128] x0) => (float[n, 128] x8) {{ {body} }}", 17, **weights)
    original, inputs = write_case(folder, proto, x0=noise(64, 128, seed=99))
    onnx.save(convert_float_to_float16(proto, keep_io_types=True), folder / "seeded_fp16.onnx")
    return folder / "seeded_fp16.onnx", inputs, original


def _compare(model, inputs, original, scratch, repeats, atol=None):
    report, ours, theirs = (scratch / name for name in ("report.json", "ours.onnx", "theirs.onnx"))
    given, is_half = (model, inputs, "--against", original, "--json", report), "fp16" in model.name
    (checking,) = medians(repeats, check(*given))
    before = _distance(report)
    atol = atol or SHARE_OF_ERROR * before["max_abs"]
    budget = ("--atol", atol) if is_half else ("--min-snr", before["snr_db"] + GAIN_DB)

    def measured(label, path, command, **where):
        (found,) = medians(repeats, partial(run, list(map(str, command)), **where))
        kept = f"{narrow_weights(path) / narrow_weights(model):.0%}"
        row(label, wide_nodes(path) if is_half else "", kept, found, f"{found.seconds / checking.seconds:.1f}")

    fix = [*NODEWISE, "fix", *given, *budget, "--output", ours, "--device", "cpu"]
    measured(f"{model.stem}, `{budget[0]} {budget[1]:.3g}`", ours, fix)
    try:
        if is_half:
            command = [*PEER, original, inputs, budget[1], theirs]
            measured("The same by auto_mixed_precision", theirs, command, cwd=ROOT)
    except SystemExit as ending:
        is_late = f"ended with {-signal.SIGALRM}:" in str(ending)
        if not (is_late or "validation failed for final" in str(ending)):
            raise
        outcome = f"not done in {PEER_SECONDS} s" if is_late else "found no mixture"
        row("The same by auto_mixed_precision", "", "", outcome, "")


def repairs(models, scratch, repeats):
    table("Repair", "Nodes in float32", "Weights still narrow", "Time", "Checks")
    _compare(*seeded_pair(scratch), scratch, repeats, atol=0.01)
    for name in ("minilm_int8.onnx", "minilm_fp16.onnx"):
        _compare(models / name, models / "minilm.npz", models / "minilm.onnx", scratch, repeats)


def peer(original, inputs, tolerance, output):
    from onnxconverter_common import float16
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    convert = float16.convert_float_to_float16

    def sparing_casts(model, node_block_list, **settings):
        """If it converts the model's own Cast nodes, onnxruntime refuses the result."""
        casts = [node.name for node in model.graph.node if node.op_type == "Cast"]
        return convert(model, node_block_list=[*node_block_list, *casts], **settings)

    float16.convert_float_to_float16 = sparing_casts
    signal.alarm(PEER_SECONDS)
    feeds = dict(np.load(inputs))
    mixed = auto_convert_mixed_precision(onnx.load(original), feeds, rtol=0, atol=float(tolerance), keep_io_types=True)
    onnx.save(mixed, output)


if __name__ == "__main__":
    peer(*sys.argv[1:])
