"""Each rewrite, run in onnxruntime on drawn shapes and attributes, gives what the engine gives for the node itself.

A model with free axes is rewritten once and then run at two sizes, so a size that was baked in would show.
"""

from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from nodewise.engine.arrays.device import CPU
from nodewise.engine.deployment import Deployment
from nodewise.engine.interpret.run import run_model
from nodewise.engine.repair.barriers import BARRIERS, with_barriers
from nodewise.engine.repair.editing import rewritten
from nodewise.engine.repair.facts import Facts, Inapplicable
from nodewise.engine.repair.rewrites import (
    INEXACT,
    REWRITES,
    definitions,
    integers,
    layers,
    recurrent,
    resize,
    types,
    windows,
)
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from tests.support.models import model_of, noise, parse

SEEDS = range(12)


def single(op, inputs, outputs=1, opset=19, free=(), **attributes):
    """The first input is the model's, with `free` axes. The others are constants."""
    x, names = inputs[0], ["" if value is None else f"in{place}" for place, value in enumerate(inputs)]
    node = helper.make_node(op, names, [f"out{n}" for n in range(outputs)], "node", **attributes)
    shape = [f"free{axis}" if axis in free else size for axis, size in enumerate(x.shape)]
    given = helper.make_tensor_value_info("in0", helper.np_dtype_to_tensor_dtype(x.dtype), shape)
    weights = [numpy_helper.from_array(value, name) for name, value in zip(names, inputs, strict=True) if name][1:]
    graph = helper.make_graph([node], "single", [given], [onnx.ValueInfoProto(name=y) for y in node.output], weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    other = np.take(x, np.arange(x.shape[free[-1]] + 3), free[-1], mode="wrap") if free else x
    return onnx.shape_inference.infer_shapes(proto), [x, other]


def assert_alike(proto, edited, samples, tolerance=2e-5):
    session = OnnxRuntime().open_as_deployed(edited, Deployment("none"))
    for x in samples:
        got = session.run({"in0": x})
        for name, want in run_model(model_of(proto), {"in0": x}, CPU).items():
            assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got[name], want, tolerance, tolerance * (want.dtype != np.float64))
            else:
                np.testing.assert_array_equal(got[name], want)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def drawn_windows(
    rng, ops, pads=("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"), free=(0, 2), dilations=3, groups=(1, 2)
):
    op, rank, auto_pad, group = pick(rng, *ops), pick(rng, 1, 2), pick(rng, *pads), pick(rng, *groups)
    kernel, x = rng.integers(2, 4, rank).tolist(), noise(2, 4, *rng.integers(7, 11, rank))
    given = {"strides": rng.integers(1, 3, rank).tolist(), "dilations": rng.integers(1, dilations, rank).tolist()}
    given |= {"pads": rng.integers(0, 2, 2 * rank).tolist()} if auto_pad == "NOTSET" else {"auto_pad": auto_pad}
    if op == "ConvTranspose":
        given["strides"] = rng.integers(1, 5, rank).tolist()
        return single(op, [x, noise(4, 3, *kernel), noise(3 * group)], free=free, group=group, **given)
    if op == "Conv":
        return single(op, [x, noise(6, 4 // group, *kernel), noise(6)], free=free, group=group, **given)
    given |= {"ceil_mode": pick(rng, 0, 1)} if auto_pad == "NOTSET" else {}
    given |= {"count_include_pad": pick(rng, 0, 1)} if op == "AveragePool" else {}
    return single(op, [x], free=free, kernel_shape=kernel, **given)


def drawn_resize(rng):
    crop, axes = resize.CROP, pick(rng, [3, 2], [2, 3], [-1, 1])
    mode = pick(rng, crop, crop, crop, "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    roi = np.float32([*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.6, 1.2, 2)]) if mode == crop else None
    target = pick(rng, [np.float32([pick(rng, 1, 2), 3])], [None, np.int64([pick(rng, 1, 5, 7), 11])])
    given = {"mode": pick(rng, "nearest", "linear", "cubic"), "extrapolation_value": 9.0, "axes": axes}
    given |= {"exclude_outside": pick(rng, 0, 1)} if given["mode"] == "cubic" else {}
    given |= {"nearest_mode": pick(rng, "floor", "round_prefer_floor", "round_prefer_ceil")}
    return single(
        "Resize", [noise(1, 2, 5, 6), roi, *target], free=(2, 3), coordinate_transformation_mode=mode, **given
    )


def permuted_resize(rng):
    target = pick(rng, [np.float32([2, 3])], [None, rng.integers(7, 12, 2)])
    return single("Resize", [noise(1, 2, 5, 6), None, *target], free=(0, 3), axes=pick(rng, [3, 2], [-1, 0]))


def drawn_recurrence(rng, plain=False):
    op, direction = pick(rng, "LSTM", "LSTM", "GRU", "RNN"), pick(rng, "forward", "reverse", "bidirectional")
    ways, width, layout = 1 + (direction == "bidirectional"), recurrent.GATES[op] * 3, int(plain or pick(rng, 0, 1))
    state = noise(*((2, ways) if layout else (ways, 2)), 3, seed=4)
    optional = [noise(ways, 2 * width), np.int32([5, 2]), state, *([-state, noise(ways, 9)] if op == "LSTM" else [])]
    inputs = [noise(*((2, 5) if layout else (5, 2)), 4), noise(ways, width, 4, seed=1), noise(ways, width, 3) / 2]
    given = {"clip": 0.7} if not plain and pick(rng, 0, 1) else {}
    given |= {"GRU": {"linear_before_reset": pick(rng, 0, 1)}, "LSTM": {"input_forget": pick(rng, 0, 0, 1)}}.get(op, {})
    inputs += [pick(rng, value, value, None) for value in optional]
    return single(
        op, inputs, 2 + (op == "LSTM"), free=(layout,), direction=direction, hidden_size=3, layout=layout, **given
    )


def drawn_reduction(rng, *ops):
    op, shape = pick(rng, *ops), rng.integers(1, 4, 3)
    x = rng.integers(-(2**54), 2**54, shape) >> {"Prod": 46, "SumSquare": 26}.get(op, 0)
    axes = pick(rng, [0], [-1]) if op == "Prod" else pick(rng, [1], [-1, 0], [])
    return single(f"Reduce{op}", [x, np.int64(axes)], free=(0, 2), keepdims=pick(rng, 0, 1))


def drawn_product(rng):
    x, w = rng.integers(0, 256, (3, 40), np.uint8), rng.integers(-128, 128, (40, 5), np.int8)
    return single("MatMulInteger", [x, w, *pick(rng, [], [np.array(7, np.uint8), w[0]])], free=(0,))


def drawn_function(rng):
    x, op = noise(*rng.integers(2, 6, 3)), pick(rng, "Softmax", "HardSwish", "Elu", "LayerNormalization", "Mish")
    return single(op, [x, *[noise(x.shape[-1])] * (op == "LayerNormalization")], free=(0, 1))


def drawn_typed(rng):
    x = np.abs(noise(3, *rng.integers(1, 5, 1))) * 20
    op, inputs = pick(rng, ("Sqrt", [x]), ("Less", [x, x[0]]), ("Max", [x.astype("i2"), x[0].astype("i2")]))
    return single(op, inputs, free=(0,))


WINDOWED = ("Conv", *windows.POOLS)
DRAWS = {
    windows.explicit_pads: lambda rng: drawn_windows(rng, WINDOWED, ("SAME_UPPER", "SAME_LOWER"), (0,), 2),
    windows.padding_as_node: lambda rng: drawn_windows(rng, WINDOWED),
    windows.tap_by_tap: lambda rng: drawn_windows(rng, WINDOWED),
    windows.cropping_as_node: lambda rng: drawn_windows(rng, ["ConvTranspose"]),
    windows.transposed_as_conv: lambda rng: drawn_windows(rng, ["ConvTranspose"]),
    windows.split_groups: lambda rng: drawn_windows(rng, ["Conv", "ConvTranspose"], ["NOTSET"], groups=[2]),
    resize.explicit_axes: permuted_resize,
    resize.as_gathers: drawn_resize,
    recurrent.time_first: lambda rng: drawn_recurrence(rng, plain=True),
    recurrent.as_scan: drawn_recurrence,
    integers.unsigned_operands: drawn_product,
    integers.int32_product: drawn_product,
    integers.sum_as_cumulative: lambda rng: drawn_reduction(rng, "Sum", "L1", "SumSquare", "Mean"),
    integers.reduction_as_scan: lambda rng: drawn_reduction(rng, *integers.STEPS),
    definitions.function_body: drawn_function,
    types.wider_type: drawn_typed,
}


@pytest.mark.parametrize("rewrite", DRAWS, ids=lambda rewrite: rewrite.__name__)
def test_a_rewrite_gives_the_nodes_values_at_any_size(rewrite):
    for seed in SEEDS:
        proto, samples = DRAWS[rewrite](np.random.default_rng(seed))
        edited, _ = rewritten(Facts(proto), ["node"], rewrite)
        onnx.checker.check_model(edited, full_check=True)
        assert_alike(proto, edited, samples)


def test_every_rewrite_is_tested():
    assert {*REWRITES.values(), *INEXACT.values()} == {
        *DRAWS,
        layers.definition,
        definitions.formula,
        definitions.stable_form,
        types.single_precision,
    }


@pytest.mark.parametrize("op", layers.LAYERS)
def test_a_layers_definition_gives_its_values(op):
    for rng in map(np.random.default_rng, SEEDS[:4]):
        x, integers = noise(2, 5, *rng.integers(2, 5, pick(rng, 1, 2))), rng.integers(-9, 10, (3, 3))
        inputs, given = {
            "GlobalLpPool": ([x], {"p": 3}),
            "InstanceNormalization": ([x, noise(5), noise(5, seed=1)], {"epsilon": 0.1}),
            "LRN": ([x], {"size": pick(rng, 2, 3), "alpha": 0.5}),
            "Gemm": ([integers, integers + 1, integers[0]], {"transB": pick(rng, 0, 1), "beta": 2.0}),
            "Hardmax": ([x], {"axis": pick(rng, 1, -1)}),
            "Pow": ([integers, rng.integers(0, 20, 3)], {}),
        }.get(op, ([x], {}))
        proto, samples = single(op, inputs, free=(0,), **given)
        assert_alike(proto, rewritten(Facts(proto), ["node"], layers.definition)[0], samples)


@pytest.mark.parametrize("op", definitions.FORMULAS)
def test_a_formula_keeps_the_digits_of_float64(op):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 700, 200), np.linspace(0, 7, 141), [1 - 1e-12, 1 + 1e-12, 1e200, np.inf]]
    )
    proto, samples = single(op, [np.concatenate([sizes, -sizes, [np.nan]])[: -1 if op != "Tan" else 340]])
    assert_alike(proto, rewritten(Facts(proto), ["node"], definitions.formula)[0], samples, 1e-13)


def test_single_precision_keeps_the_type_and_the_digits_of_float32():
    proto, samples = single("Erf", [noise(9, dtype="float64")])
    assert_alike(proto, rewritten(Facts(proto), ["node"], types.single_precision)[0], samples, 1e-6)


@pytest.mark.parametrize("barrier", BARRIERS.values())
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0), (2, 3)])
def test_a_barrier_changes_nothing(barrier, shape):
    proto, samples = single("Neg", [np.asarray(noise(*shape))])
    assert_alike(proto, with_barriers(Facts(proto), [("node", 0)], barrier), samples, 0)


def test_sizes_that_an_exporter_noted_for_inner_tensors_are_not_trusted():
    proto = parse("""(float[1, 1, n] x) => (float[1, 1, m] y) <float[1, 1, 8] t> {
        t = Relu (x)  [pool] y = MaxPool <kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER"> (t)
    }""")
    with pytest.raises(Inapplicable):
        rewritten(Facts(proto), ["pool"], windows.explicit_pads)


@pytest.mark.parametrize(
    ("op", "inputs", "given"),
    [
        ("Softplus", [np.float64([800, -700, 30, -40, 0, 1e-9, np.inf, -np.inf, np.nan])], {}),
        ("ReduceLogSumExp", [np.int32([[800, 3, 1], [-800, -900, -800]]), np.int64([1])], {}),
        ("ReduceLogSumExp", [np.float64([[800, 799], [-np.inf] * 2, [np.inf, 1]]), np.int64([-1])], {"keepdims": 0}),
        ("ReduceLogSumExp", [np.int64([[5000, 1], [3, 5000]])], {"opset": 13, "axes": [0], "keepdims": 0}),
    ],
)
def test_no_rewrite_overflows_in_an_exponential(op, inputs, given):
    proto, samples = single(op, inputs, **given)
    assert_alike(proto, rewritten(Facts(proto), ["node"], definitions.stable_form)[0], samples, 1e-13)
    with pytest.raises(Inapplicable):
        rewritten(Facts(proto), ["node"], definitions.function_body)


@pytest.mark.parametrize("rewrite", [integers.sum_as_cumulative, integers.reduction_as_scan])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_mean_is_exact_where_the_sum_wraps_around(rewrite, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng(0).integers(low, high, (40, 6), dtype)
    x = np.concatenate([np.array([[high] * 6, [low] * 6, [12, -1, 0, 0, 0, 0]], dtype), drawn, drawn % 31 - 15])
    proto, _ = single("ReduceMean", [x, np.int64([1])], keepdims=0)
    session = OnnxRuntime().open_as_deployed(rewritten(Facts(proto), ["node"], rewrite)[0], Deployment())
    assert session.run({"in0": x})["out0"].tolist() == [int(Fraction(sum(row), 6)) for row in x.tolist()]
