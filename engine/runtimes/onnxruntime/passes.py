"""Which of onnxruntime's optimiser passes change a model."""

import re
from collections.abc import Callable, Iterator, Sequence

from onnx import ModelProto, TensorProto, helper

from nodewise.engine.deployment import Deployment

LogOf = Callable[[ModelProto, Deployment], str]  # What onnxruntime logs as it opens a session.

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


def any_model() -> ModelProto:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "any", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def suspect_optimizers(log_of: LogOf, model: ModelProto, deployment: Deployment) -> Iterator[list[str]]:
    """Ever larger sets of passes. With one pass off, another may make the same mistake."""
    changing: set[str] = set()
    everything = list(passes_run(log_of, any_model(), deployment))  # A pass that raises logs nothing.
    for _ in range(ROUNDS):
        passes = passes_run(log_of, model, deployment.disabling(sorted(changing)))
        everything += [name for name in passes if name not in everything]
        if not (more := {name for name, changed in passes.items() if changed} - changing):
            break
        changing |= more
        yield _with_rules([name for name in everything if name in changing])
    yield _with_rules(everything)


def _with_rules(passes: Sequence[str]) -> list[str]:
    return [name for whole in passes for name in (whole, *RULES.get(whole, "").split())]


def passes_run(log_of: LogOf, model: ModelProto, deployment: Deployment) -> dict[str, bool]:
    """The passes in the order of their first run, and whether each changed the graph. Only the log tells that."""
    passes: dict[str, bool] = {}
    for name, modified, status in PASS_IN_LOG.findall(log_of(model, deployment)):
        passes[name] = passes.get(name, False) or modified == "1" or status != "OK"
    return passes
