"""RNN, GRU and LSTM against onnxruntime, with their measured bound tried both ways."""

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.errors import Unsupported
from tests.support.engine_alone import computed, status_with
from tests.support.models import noise
from tests.support.single_node import assert_bound_holds, traced, verdict

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
every_cell = pytest.mark.parametrize("op", GATES)


def layer(op, steps=5, batch=3, features=4, size=6, directions=1, gain=1.0, dtype="float32"):
    """X, W, R and B, and the settings that go with them."""
    rows = GATES[op] * size
    tensors = [
        noise(steps, batch, features),
        noise(directions, rows, features, seed=1) / features**0.5,
        noise(directions, rows, size, seed=2) * gain / size**0.5,
        noise(directions, 2 * rows, seed=3) / 3,
    ]
    return [x.astype(dtype) for x in tensors], {"hidden_size": size, "outputs": 3 if op == "LSTM" else 2}


@every_cell
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_directions_with_lengths_and_initial_states(device, op, direction, dtype):
    count = 1 + (direction == "bidirectional")
    tensors, settings = layer(op, directions=count, dtype=dtype)
    tensors += [np.int32([5, 1, 3]), noise(count, 3, 6, seed=4, dtype=dtype)]
    if op == "LSTM":
        tensors += [noise(count, 3, 6, seed=5, dtype=dtype), noise(count, 18, seed=6, dtype=dtype)]
    assert_bound_holds(device, op, tensors, direction=direction, **settings)


@every_cell
@pytest.mark.parametrize(
    "name",
    ["Relu", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu", "Softsign", "Softplus"],
)
def test_each_activation_takes_its_own_parameters(device, op, name):
    tensors, settings = layer(op, gain=0.5)
    names = {"RNN": [name], "GRU": ["Sigmoid", name], "LSTM": ["Sigmoid", name, name]}[op]
    count = names.count(name)
    parameters = {"activation_alpha": [0.6, 0.4][:count], "activation_beta": [0.3, 0.7][:count]}
    assert_bound_holds(device, op, tensors, activations=names, **parameters, **settings)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Tanh", "LeakyRelu"], "activation_alpha": [0.3]}),
    ],
)
def test_attributes_that_change_the_cell(op, attributes):
    tensors, settings = layer(op, directions=2)
    assert_bound_holds(CPU, op, tensors, direction="bidirectional", **attributes, **settings)


@every_cell
@pytest.mark.parametrize(("size", "batch", "memory"), [(48, 1, 0), (1, 32, 0), (24, 1, 8)])
def test_the_bound_stays_tight_over_hundreds_of_steps(op, size, batch, memory):
    tensors, settings = layer(op, steps=400, batch=batch, features=16, size=size)
    if op != "RNN":  # The gate that keeps the old state.
        tensors[3][:, 2 * size if op == "LSTM" else 0 :][:, :size] += memory
    assert_bound_holds(CPU, op, tensors, **settings)


def test_a_chaotic_recurrence_is_neither_blamed_nor_called_right():
    tensors, settings = layer("RNN", steps=300, batch=1, size=64, gain=4)
    judgement = verdict(CPU, "RNN", tensors, **settings)
    assert (judgement.status, "amplifies rounding" in judgement.reason) == ("ambiguous", True)


def test_an_empty_sequence_may_keep_or_lose_its_state(device):
    tensors, settings = layer("GRU")
    assert_bound_holds(device, "GRU", [*tensors, np.int32([5, 0, 2]), noise(1, 3, 6)], status="ambiguous", **settings)


@every_cell
def test_batch_first_is_the_same_layer_transposed(op):
    (x, *weights), settings = layer(op, directions=2)
    settings["direction"], lengths, h = "bidirectional", np.int32([5, 1, 3]), noise(2, 3, 6)
    plain = computed(CPU, op, [x, *weights, lengths, h], **settings)
    turned = computed(CPU, op, [x.swapaxes(0, 1), *weights, lengths, h.swapaxes(0, 1)], layout=1, **settings)
    for want, got in zip(plain, turned, strict=True):
        np.testing.assert_allclose(got, np.moveaxis(want, -2, 0), atol=1e-6)


@every_cell
def test_nan_excuses_only_the_sequence_that_holds_it(op):
    tensors, settings = layer(op)
    tensors[0][2, 1, 0] = np.nan
    node, trace = traced(CPU, op, tensors, **settings)
    y = trace.arrays["y0"].copy()
    assert status_with(node, trace, y0=y) == "ambiguous"
    y[4, 0, 0, 0] += 1e-3
    assert status_with(node, trace, y0=y) == "wrong"


def test_an_unknown_activation_is_declined():
    tensors, settings = layer("RNN")
    with pytest.raises(Unsupported, match="Mish"):
        computed(CPU, "RNN", tensors, activations=["Mish"], **settings)


def test_onnxruntime_is_blamed_for_leaving_the_cell_state_unclipped():
    (x, w, r, b), settings = layer("LSTM")
    assert verdict(CPU, "LSTM", [x, w, r, b + 2], clip=0.8, **settings).status == "wrong"


@pytest.mark.parametrize("name", ["ThresholdedRelu", "Affine"])
def test_onnxruntime_is_blamed_for_a_default_alpha_of_zero(name):
    tensors, settings = layer("RNN", gain=0.5)
    assert verdict(CPU, "RNN", tensors, activations=[name], **settings).status == "wrong"
    assert_bound_holds(CPU, "RNN", tensors, activations=[name], activation_alpha=[1.0], **settings)
