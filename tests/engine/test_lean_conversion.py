"""Converted CNTK models rearrange their sequences once, and can do without a time axis."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

from nodewise.engine import check as checking
from nodewise.engine.arrays.device import CPU
from nodewise.engine.cntk.convert import builder
from nodewise.engine.cntk.convert.model import convert
from nodewise.engine.cntk.time_axis import needs_no_time_axis, without_time_axis
from nodewise.engine.cntk.v2.dictionary import ALL_AXES, DYNAMIC_AXIS, Axis
from nodewise.engine.errors import InputError
from nodewise.engine.interpret.run import run_model
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import as_chosen
from nodewise.engine.request import Source
from tests.support.cntk_graphs import Draft
from tests.support.models import SHARED, TINY, blamed, report_on

RESNET = SHARED / "cntk/wild/v1-cifar10-resnet/model.cntk"


def drafted(seed=0):
    draft = Draft(seed)
    draft.lengths = np.array([3, 1])
    return draft


def residual_network(draft):
    x = draft.input((2, 4, 4), 2)
    for _ in range(3):
        statistics = [draft.weights(2, 1, value=value) for value in (2, 0.5, 0.1, 3)]
        y = draft.apply("BatchNormalization", x, *statistics, draft.weights(value=1), spatial=True)
        x = draft.apply("Plus", x, draft.apply("ReLU", y))
    return x


def stacked_cells(draft):
    x = draft.input((3,), 2)
    for _ in range(3):
        state = f"Tanh{len(draft.functions) + 4}_Output_0"
        before = draft.apply("PastValue", state, draft.weights(value=0), offset=1)
        terms = [draft.apply("Times", draft.weights(3, 3), operand, outputRank=1) for operand in (x, before)]
        assert draft.apply("Tanh", draft.apply("Plus", *terms)) == state
        x = draft.apply("ReLU", state)
    return x


def operators(model):
    return Counter(node.op_type for node in convert(model).proto.graph.node)


@pytest.fixture
def verify(tmp_path, monkeypatch):
    """A whole check of a drafted model, which has no file."""

    def run(model, sample, recorded=None, **options):
        monkeypatch.setattr(checking, "load_model", lambda source: model)
        np.savez(tmp_path / "inputs.npz", **sample)
        np.savez(tmp_path / "expected.npz", **recorded or {})
        return report_on(TINY, tmp_path / "inputs.npz", expected=recorded and tmp_path / "expected.npz", **options)

    return run


def test_a_run_of_layers_folds_batch_and_time_once():
    draft = drafted()
    found = operators(draft.model(residual_network(draft)))
    # The residual's first Add reads the folded input too. Of the shapes, one unfolds and one is for the gaps.
    assert (found["BatchNormalization"], found["Reshape"], found["Shape"]) == (3, 2, 2)


def test_stacked_cells_are_transposed_once_on_each_side():
    draft = drafted()
    found = operators(draft.model(stacked_cells(draft)))
    assert (found["RNN"], found["Transpose"], found["Cast"]) == (3, 2, 1)


def test_outputs_on_one_axis_share_their_mask():
    draft = drafted()
    x = draft.input((3,), 2)
    found = operators(draft.model(*(draft.apply(op, x) for op in ("Tanh", "Sin", "Abs"))))
    assert (found["Where"], found["Range"], found["Shape"]) == (3, 1, 1)


def cells_then_normalisation(draft):
    statistics = [draft.weights(3, value=value) for value in (2, 0.5, 0.1, 3)]
    y = draft.apply("BatchNormalization", stacked_cells(draft), *statistics, draft.weights(value=1), spatial=False)
    return draft.apply("Tanh", draft.apply("Plus", y, "Input4"))


@pytest.mark.parametrize("build", [residual_network, stacked_cells, cells_then_normalisation])
def test_rearranged_sequences_are_proved_and_held_to_a_recording(verify, build):
    draft = drafted()
    model = draft.model(build(draft))
    sample = {name: np.nan_to_num(array) for name, array in draft.sample_for(model).items()}
    recorded, inner = run_model(model, sample, CPU, all_nodes=True), next(iter(convert(model).layouts))
    assert verify(model, sample, recorded).verdict == "pass"
    spoilt = verify(model, sample, recorded | {inner: recorded[inner] + 0.01})
    assert [tensor.name for tensor in spoilt.expected if tensor.error and tensor.error.ratio > 1] == [inner]


def test_the_proof_sees_a_sequence_that_was_left_time_first(verify, monkeypatch):
    draft, rearranged = drafted(), builder.Region.rearranged
    draft.lengths = np.array([2, 2, 2])  # As wide as the batch is large.
    model = draft.model(stacked_cells(draft))

    def forgetful(region, x, given, wanted):
        return rearranged(region, x, replace(given, time_first=False), wanted) if not wanted.time_first else x

    monkeypatch.setattr(builder.Region, "rearranged", forgetful)
    report = verify(model, {name: np.nan_to_num(array) for name, array in draft.sample_for(model).items()})
    assert "conversion" in dict(blamed(report))


def test_without_a_time_axis_each_step_is_a_sample(verify):
    draft = drafted()
    y = residual_network(draft)
    model = draft.model(y, draft.apply("ReduceElements", y, reductionOpName="Sum", axis=Axis(ALL_AXES)))
    assert needs_no_time_axis(model.graph)
    proto = convert(without_time_axis(model)).proto
    assert [onnx.printer.to_text(proto.graph).count(word) for word in ("lengths", "time")] == [0, 0]
    assert [len(value.type.tensor_type.shape.dim) for value in proto.graph.input] == [4]
    sample = draft.sample_for(model)
    report = verify(model, sample, run_model(model, sample, CPU), no_time_axis=True)
    assert (report.verdict, len(report.expected)) == ("pass", 2)


@pytest.mark.parametrize(
    ("op", "build"),
    [
        ("Recurrence", stacked_cells),
        ("PastValue", lambda d: d.apply("PastValue", d.input((3,), 2), d.weights(value=0), offset=1)),
        (
            "ReduceElements",
            lambda d: d.apply("ReduceElements", d.input((3,), 2), reductionOpName="Sum", axis=Axis(DYNAMIC_AXIS, "t")),
        ),
    ],
)
def test_a_model_that_looks_along_time_keeps_its_axis(op, build):
    draft = drafted()
    model = draft.model(build(draft))
    assert not needs_no_time_axis(model.graph)
    with pytest.raises(InputError, match=rf"needs its time axis: .* \({op}\) looks along it"):
        without_time_axis(model)


@pytest.mark.skipif(not RESNET.exists(), reason="the case collection is not at hand")
def test_cntks_resnet_20_has_at_most_90_nodes():
    model = as_chosen(load_model(Source.local(RESNET)), ["z"], no_time_axis=True)
    assert operators(model).total() <= 90
