"""A misspelt optional input is refused, and other extra tensors are not."""

import numpy as np
import onnx
import pytest

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import with_outputs
from nodewise.engine.request import Source
from tests.support.command import nodewise
from tests.support.models import CNTK, model_of, noise, parse, write_case

X, ROW = noise(2, 3), noise(3)
PROTO = parse(
    """(float[n, 3] x, float[3] scale, float[3] eps, float[3] label_weights) => (float[n, 3] y, float[3] scales) {
        scales = Mul (scale, label_weights)  scaled = Mul (x, scales)  y = Add (scaled, eps) }""",
    scale=ROW,
    eps=ROW,
    label_weights=ROW,
)


def read(folder, *files, model=None):
    for number, tensors in enumerate(files):
        np.savez(folder / f"{number}.npz", **tensors)
    return read_samples(model or model_of(PROTO), [Source.local(folder / f"{n}.npz") for n in range(len(files))])


@pytest.mark.parametrize(
    ("name", "meant"),
    [("scael", "scale"), ("Scale", "scale"), ("scal", "scale"), ("scale:0", "scale"), ("epz", "eps")],
)
def test_a_name_close_to_an_optional_inputs_is_refused(tmp_path, name, meant):
    with pytest.raises(InputError, match=f'0.npz holds "{name}".*Did you mean "{meant}"'):
        read(tmp_path, {"x": X, name: ROW})


def test_the_same_letters_are_refused_whatever_the_shape(tmp_path):
    with pytest.raises(InputError, match='Did you mean "label_weights"'):
        read(tmp_path, {"x": X, "labelWeights": noise(5)})


@pytest.mark.parametrize("files", [[{"x": X}, {"scael": ROW}], [{"x": X, "scale": ROW}, {"x": X, "scael": ROW}]])
def test_a_misspelling_is_found_in_any_file_and_any_sample(tmp_path, files):
    with pytest.raises(InputError, match=r'1\.npz holds "scael"'):
        read(tmp_path, *files)


@pytest.mark.parametrize("given", ["scael={}/other.npy", "{}/scael.npy"])
def test_a_misspelt_key_or_file_name_is_refused(tmp_path, given):
    proto = parse("(float[3] a, float[3] b, float[3] scale) => (float[3] y) { y = Sum (a, b, scale) }", scale=ROW)
    onnx.save(proto, tmp_path / "m.onnx")
    for stem in ("a", "b", "other", "scael"):
        np.save(tmp_path / stem, ROW)
    done = nodewise("check", *(tmp_path / name for name in ("m.onnx", "a.npy", "b.npy")), given.format(tmp_path))
    assert (done.returncode, 'Did you mean "scale"' in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "extra",
    [
        {"labels": ROW, "loss": ROW, "y": X},
        {"scales": ROW, "scaled": ROW},
        {"scale_log": noise(7), "steps": np.array(4)},
        {"scale": ROW, "scale2": ROW},
    ],
    ids=["unrelated", "the model's own", "would not fit", "beside the real one"],
)
def test_other_extra_tensors_are_left_out_with_a_remark(tmp_path, extra):
    done = nodewise("check", *write_case(tmp_path, PROTO, x=X, **extra))
    assert (done.returncode, "so not used" in done.stdout) == (0, True), done.stderr


def test_misspelt_lengths_are_refused_but_not_those_of_a_sequence_that_is_left_out(tmp_path):
    model = with_outputs(load_model(Source.local(CNTK / "cells/model.cntk")), ["lstm"])
    recorded = np.load(CNTK / "cells/inputs.npz")
    x, lengths = (recorded[port.name] for port in model.graph.inputs)
    with pytest.raises(InputError, match=r'Did you mean "x\.lengths"'):
        read(tmp_path, {"x": x, "x.length": lengths}, model=model)
    (sample,) = read(tmp_path, {"x": x, "t": x, "t.lengths": lengths}, model=model)
    assert [array.shape for array in sample.values()] == [x.shape, lengths.shape]
