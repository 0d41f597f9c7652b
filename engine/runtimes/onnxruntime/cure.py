"""Finding what to change in a deployment so that a fault goes away. Every cure has been run."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from onnx import ModelProto, TensorProto, helper

from nodewise.engine.arrays.device import Device
from nodewise.engine.deployment import Deployment
from nodewise.engine.runtimes.onnxruntime.session import passes_run

# Rewrite rules run inside these two passes, and are not logged. onnxruntime ignores a name that it does not know.
RULES = {
    "Level1_RuleBasedTransformer": """
        EliminateIdentity EliminateSlice EliminateDropout UnsqueezeElimination ExpandElimination CastElimination
        CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
        GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
        MatMul_BatchNormalization_Fusion LabelEncoderFusion""",
    "Level2_RuleBasedTransformer": "ClipQuantRewrite ReluQuantRewrite",
}
# Without VNNI, x86 kernels add two 8-bit products in 16 bits, which saturates. This setting takes a slower, safe way.
EXACT_QUANTISATION = {"session.x64quantprecision": "1"}
ROUNDS = 4

Cures = Callable[[Deployment], bool]


def _disabling(deployment: Deployment, names: Sequence[str]) -> Deployment:
    return replace(deployment, disabled_optimizers=(*deployment.disabled_optimizers, *names))


def _suspects(model: ModelProto, device: Device, deployment: Deployment) -> Iterator[list[str]]:
    """Ever larger sets of passes. With one pass off, another may make the same mistake."""
    changing: set[str] = set()
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph = helper.make_graph(
        [helper.make_node("Neg", ["x"], ["y"])], "any", [value], [helper.make_empty_tensor_value_info("y")]
    )
    plain = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    everything = list(passes_run(plain, device, deployment))  # A pass that raises logs nothing.
    for _ in range(ROUNDS):
        passes = passes_run(model, device, _disabling(deployment, sorted(changing)))
        everything += [name for name in passes if name not in everything]
        if not (more := {name for name, changed in passes.items() if changed} - changing):
            break
        changing |= more
        yield [name for name in everything if name in changing]
    yield everything


def _needed(cures: Callable[[list[str]], bool], kept: list[str], maybe: list[str]) -> list[str]:
    """The few of `maybe` that cure together with `kept`, given that all of them do and `kept` alone does not.

    Later names are preferred: an early pass often only prepares the graph for the one that goes wrong.
    """
    if len(maybe) == 1:
        return maybe
    early, late = maybe[: len(maybe) // 2], maybe[len(maybe) // 2 :]
    if cures(kept + late):
        return _needed(cures, kept, late)
    from_early = _needed(cures, kept + late, early)
    return from_early if cures(kept + from_early) else from_early + _needed(cures, kept + from_early, late)


def find_cure(
    model: ModelProto, device: Device, deployment: Deployment, cures: Cures, settings: Sequence[Deployment]
) -> Deployment | None:
    """`settings` are tried first, since they give up less speed than a pass that is turned off."""
    if cure := next(filter(cures, settings), None):
        return cure
    for passes in _suspects(model, device, deployment):
        names = [name for whole in passes for name in (whole, *RULES.get(whole, "").split())]
        if names and cures(_disabling(deployment, names)):
            return _disabling(deployment, _needed(lambda some: cures(_disabling(deployment, some)), [], names))
    unoptimised = replace(deployment, level="none")
    return unoptimised if deployment.level != "none" and cures(unoptimised) else None


def passes_turned_off(deployment: Deployment, cure: Deployment | None) -> list[str]:
    return list(cure.disabled_optimizers[len(deployment.disabled_optimizers) :]) if cure else []


def advice(deployment: Deployment, cure: Deployment | None) -> str:
    if cure is None:
        return "No optimiser pass or setting was found that cures it."
    if passes := passes_turned_off(deployment, cure):
        call, flags = f"disabled_optimizers={passes}", [f"--disable-optimizer {shlex.quote(name)}" for name in passes]
    elif cure.session_config != deployment.session_config:
        entries = [f"{key}={value}" for key, value in EXACT_QUANTISATION.items()]
        call, flags = f"the session entry {entries[0]}", [f"--session-config {entry}" for entry in entries]
    elif cure.memory_reuse != deployment.memory_reuse:
        call, flags = "enable_mem_reuse=False", ["--no-memory-reuse"]
    else:
        call, flags = "graph optimisations off", ["--optimization-level none"]
    return f"Create the session with {call} (here: {' '.join(flags)}); that was run, and cures it."
