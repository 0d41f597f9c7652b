"""The deployed check where the CUDA provider's options or kernels change a result. A stand-in plays it on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.deployed.run import Deployed
from nodewise.engine.deployment import Deployment
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER, CUDA_PROVIDER
from tests.support import cuda_kernels as cuda
from tests.support.faulty_runtime import FaultyRuntime
from tests.support.models import model_of, noise, parse
from tests.support.planting import trace_of

TRUE_FLOAT32 = {"use_tf32": "0"}
IMAGE, STEPS = noise(1, 4, 6, 6), noise(3, 2, 8)
PRODUCTS = {
    "MatMul": ("MatMul (x, w)", STEPS, {"w": noise(8, 8)}),
    "Einsum": ('Einsum <equation = "abc,cd->abd"> (x, w)', STEPS, {"w": noise(8, 8)}),
    "ConvTranspose": ("ConvTranspose (x, w)", IMAGE, {"w": noise(4, 4, 2, 2)}),
    "LSTM": ("LSTM <hidden_size = 4> (x, w, r)", STEPS, {"w": noise(1, 16, 8) / 3, "r": noise(1, 16, 4) / 3}),
    "GRU": ("GRU <hidden_size = 4> (x, w, r)", STEPS, {"w": noise(1, 12, 8) / 3, "r": noise(1, 12, 4) / 3}),
    "Attention": ("com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)", STEPS, {}),
}
OTHERS = {
    "AveragePool": ("AveragePool <kernel_shape = [2, 2]> (x)", IMAGE, {}),
    "MaxPool": ("MaxPool <kernel_shape = [2, 2]> (x)", IMAGE, {}),
    "BatchNormalization": ("BatchNormalization (x, s, s, s, s)", IMAGE, {"s": 1 + noise(4) / 5}),
    "SkipLayerNormalization": ("com.microsoft.SkipLayerNormalization (x, x, s)", STEPS, {"s": noise(8)}),
}


def outcome_of(call, x, weights, change, options, provider=CUDA_PROVIDER, delivered=None, before=""):
    """`change` makes y as deployed from the true one, in the trace of the optimised graph and for the user alike."""
    kind = {"float32": "float", "float64": "double"}[x.dtype.name]
    proto = parse(f"({kind}{list(x.shape)} x) => ({kind} y) {{ {before} [node] y = {call} }}", **weights)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    model = model_of(proto)

    def changed(by):
        return lambda session, feeds, device: {name: by(y) for name, y in session.run(feeds).items()}

    runtime = FaultyRuntime(
        run_as_written=changed(change),
        run_as_deployed=changed(delivered or change),
        admits=OnnxRuntime(CUDA_PROVIDER).arithmetic,
        claims=provider,
    )
    deployment = replace(Deployment(), level="none", provider_options=options)
    deployed = Deployed(model.proto, model.graph, CPU, runtime, deployment)
    return deployed.check({"x": x}, trace_of(model, {"x": x}, CPU), frozenset())


def faults(*case, **settings):
    outcome = outcome_of(*case, **settings)
    assert (outcome.crash, outcome.unproven, outcome.outputs_only) == (None, [], False)
    return [node.name for fault in outcome.faults for node in fault.original]


def off_by(share):
    return lambda y: y * y.dtype.type(1 + share)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_that_was_left_alone_is_checked_under_tf32(name):
    assert faults(*PRODUCTS[name], off_by(2.0**-11), {}) == []
    assert faults(*PRODUCTS[name], off_by(0.3), {}) == ["node"]


@pytest.mark.parametrize("name", [*OTHERS, "Attention"])
def test_any_node_that_was_left_alone_is_checked_under_another_option(name):
    case, options = (OTHERS | PRODUCTS)[name], TRUE_FLOAT32 | {"prefer_nhwc": "1"}
    assert faults(*case, off_by(0), options) == []
    assert faults(*case, off_by(1e-3), options) == ["node"]


def test_tf32_excuses_nothing_on_the_cpu_or_in_float64():
    call, x, weights = PRODUCTS["MatMul"]
    assert faults(call, x, weights, off_by(2.0**-11), {}, provider=CPU_PROVIDER) == ["node"]
    assert faults(call, np.float64(x), {"w": np.float64(weights["w"])}, off_by(2.0**-11), {}) == ["node"]


PATCHY = noise(1, 4, 12, 24) * np.float32(np.where(np.arange(24) > 18, 1, 1e-4))
FILTERS = {side: noise(4, 4, side, side, seed=1) for side in (3, 5)}


def by_winograd(side, then=lambda y: y):
    return lambda _: then(cuda.winograd(PATCHY, FILTERS[side]))


def convolved(side, change, **settings):
    call = f"Conv <pads = {[side // 2] * 4}> (x, w)"
    return outcome_of(call, PATCHY, {"w": FILTERS[side]}, change, TRUE_FLOAT32 | {"fuse_conv_bias": "1"}, **settings)


def test_a_deployed_kernel_is_held_to_its_own_providers_bound():
    assert not convolved(3, by_winograd(3)).faults
    assert convolved(3, by_winograd(3), provider=CPU_PROVIDER).faults
    assert convolved(3, by_winograd(3, off_by(1e-3))).faults


def test_a_deployed_kernel_that_lost_half_its_digits_leaves_those_elements_open():
    outcome = convolved(5, by_winograd(5, off_by(2e-3)))
    assert (outcome.faults, outcome.partly_open) == ([], ["y"])
    assert convolved(5, by_winograd(5, lambda y: np.roll(y, 1, axis=1))).faults


def test_outputs_with_no_inner_tensors_to_judge_get_the_providers_bounds_too():
    """The user's run takes Winograd's transform, and the trace does not."""
    case = "Relu (c)", PATCHY, {"w": FILTERS[3]}, off_by(0), TRUE_FLOAT32
    before = "[conv] c = Conv <pads = [1, 1, 1, 1]> (x, w)"
    honest = by_winograd(3, lambda y: np.maximum(y, 0))
    assert not faults(*case, before=before, delivered=honest)
    assert faults(*case, before=before, delivered=honest, provider=CPU_PROVIDER)
    assert faults(*case, before=before, delivered=lambda y: off_by(1e-2)(honest(y)))
