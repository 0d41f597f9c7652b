"""Which of onnxruntime's optimiser passes change a model."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence

from onnx import ModelProto, TensorProto, helper

from nodewise.engine.deployment import Deployment
from nodewise.engine.runtimes.onnxruntime.session import INFORMATION, OnnxSession, session_options
from nodewise.engine.runtimes.protocol import Crash

# Rewrite rules run inside these two passes, and are not logged. onnxruntime ignores a name that it does not know.
RULES = {
    "Level1_RuleBasedTransformer": """
        EliminateIdentity EliminateSlice EliminateDropout UnsqueezeElimination ExpandElimination CastElimination
        CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
        GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
        MatMul_BatchNormalization_Fusion LabelEncoderFusion""",
    "Level2_RuleBasedTransformer": "ClipQuantRewrite ReluQuantRewrite",
}
PASS_IN_LOG = re.compile(r"GraphTransformer (\S+) modified: (\d) with status: (\w+)")
ROUNDS = 4


def suspect_optimizers(model: ModelProto, provider: str, deployment: Deployment) -> Iterator[list[str]]:
    """Ever larger sets of passes. With one pass off, another may make the same mistake."""
    changing: set[str] = set()
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph = helper.make_graph(
        [helper.make_node("Neg", ["x"], ["y"])], "any", [value], [helper.make_empty_tensor_value_info("y")]
    )
    plain = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    everything = list(_passes_run(plain, provider, deployment))  # A pass that raises logs nothing.
    for _ in range(ROUNDS):
        passes = _passes_run(model, provider, deployment.disabling(sorted(changing)))
        everything += [name for name in passes if name not in everything]
        if not (more := {name for name, changed in passes.items() if changed} - changing):
            break
        changing |= more
        yield _with_rules([name for name in everything if name in changing])
    yield _with_rules(everything)


def _with_rules(passes: Sequence[str]) -> list[str]:
    return [name for whole in passes for name in (whole, *RULES.get(whole, "").split())]


def _passes_run(model: ModelProto, provider: str, deployment: Deployment) -> dict[str, bool]:
    """The passes in the order of their first run, and whether each changed the graph.

    onnxruntime tells this only in its log, which it writes straight to the standard error descriptor.
    """
    options = session_options(deployment.level, deployment.session_config)
    options.log_severity_level = INFORMATION
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with contextlib.suppress(Crash):  # The log up to a crash is still of use.
                OnnxSession(model, options, provider, deployment.provider_options, deployment.disabled_optimizers)
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        lines = PASS_IN_LOG.findall(log.read().decode(errors="replace"))
    passes: dict[str, bool] = {}
    for name, modified, status in lines:
        passes[name] = passes.get(name, False) or modified == "1" or status != "OK"
    return passes
