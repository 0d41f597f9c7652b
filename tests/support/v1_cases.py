"""v1 networks, each with its outputs worked out in NumPy. A case runs at every version where its fields change."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.v1_files import CHW, HWC, LENGTHS, File, numbers

CASES = {}
INSIDE = np.arange(max(LENGTHS)) < LENGTHS[:, None]


def case(*versions, dtype="float32"):
    def register(build):
        for version in versions:
            CASES[f"{build.__name__}-v{version}"] = lambda v=version: (file := File(v, dtype), build(file))
        return build

    return register


def windows(x, kernel, strides, before=(0, 0), after=(0, 0)):
    """[batch, time, channel, position, position, tap, tap] from planes whose last two axes are the image's."""
    x = np.pad(x, [(0, 0)] * 3 + list(zip(before, after, strict=True)))
    return sliding_window_view(x, kernel, (3, 4))[:, :, :, :: strides[0], :: strides[1]]


def from_hwc(x):
    """Planes [channel, width, height] from an image declared as [height, width, channel]."""
    height, width, channels = x.shape[2:]
    return np.moveaxis(x.reshape(*x.shape[:2], width, height, channels), 4, 2)


def to_hwc(planes):
    channels, width, height = planes.shape[2:]
    return np.moveaxis(planes, 2, 4).reshape(*planes.shape[:2], height, width, channels)


@case(1, 2, 3, 7, 8, 10, 12, 31)
def dense(f):
    """The matrix spans all the image's axes, and the bias adds one."""
    x, w, bias = f.input("x", 2, 3, 4), f.draw(24, 5), f.draw(1, 5)
    y = f.node("Plus", f.times(f.parameter(w, "W"), "x"), f.parameter(bias))
    return {f.node("Tanh", y): np.tanh(x.reshape(2, 3, 1, 24) @ w + bias)}


@case(1, 31)
def normalisation_by_stored_statistics(f):
    x, mean, scale = f.input("x", 1, 1, 4), f.draw(1, 4), f.draw(1, 4, low=1, high=2)
    stored = [f.node(kind, "x", fields=(b"\1", f.matrix(v))) for kind, v in (("Mean", mean), ("InvStdDev", scale))]
    given = [f.parameter(v) for v in (mean, scale)]
    mean, scale = mean.reshape(4, 1, 1), scale.reshape(4, 1, 1)
    return {
        f.node("PerDimMeanVarNormalizationNode", "x", *stored): (x - mean) * scale,
        f.node("PerDimMeanVarDeNormalization", "x", *given): x / scale + mean,
    }


@case(1)
def scores_less_a_prior(f):
    """The labels, and so their mean, are a vector in the shape of an image."""
    x, _, prior = f.input("x", 4), f.input("labels", 1, 1, 4), f.draw(1, 4, low=0.1)
    mean = f.node("Mean", "labels", fields=(b"\1", f.matrix(prior)))
    return {f.node("Minus", "x", f.node("Log", mean)): x - np.log(prior)}


@case(2, 31)
def products(f):
    x, z, table, diagonal, w = f.input("x", 6), f.input("z", 2), f.draw(3, 4), f.draw(1, 6), f.draw(5, 6)
    cosine = (x * diagonal).sum(-1, keepdims=True) / np.linalg.norm(x, axis=-1, keepdims=True)
    unit = f.node("Plus", f.node("Minus", "x", "x"), f.parameter(diagonal))
    return {
        f.node("LookupTable", f.parameter(table), "x"): (x.reshape(2, 3, 2, 3) @ table).reshape(2, 3, 8),
        f.node("DiagTimes", f.parameter(diagonal), "x"): x * diagonal,
        f.node("KhatriRaoProduct", "x", "z"): (z[..., None] * x[:, :, None]).reshape(2, 3, 12),
        f.times(f.parameter(w), "x", "TransposeTimes"): x @ w.T,
        f.times("x", "x", "TransposeTimes"): (x * x).sum(-1, keepdims=True),
        f.node("CosDistance", "x", unit): cosine / np.linalg.norm(diagonal),
    }


@case(31)
def elementwise(f):
    x, low, high = f.input("x", 4), f.parameter(-0.3), f.parameter(0.4)
    training = f.node("EnvironmentInput", fields=["isTraining"])
    formatting = (b"\0", "", b"\0\1", b" \0" * 8)
    traced = f.node("Trace", "x", fields=("x is", numbers("QQ?", 0, 0, False), *formatting, numbers("QQ", 9, 9)))
    return {
        f.node("Clip", low, high, "x"): x.clip(-0.3, 0.4),
        f.node("If", training, high, f.node("Cosine", traced)): np.cos(x),
        f.node("ExponentialLinearUnit", "x"): np.where(x < 0, np.expm1(x), x),
        f.node("ColumnElementTimes", "x", high): x * 0.4,
    }


@case(2, 3, 15, 16, 22, 24, 25, 27)
def shaping(f):
    x = f.input("x", 4, 3, 2)
    kept = f.node("Dropout", "x", fields=[f.since(16, numbers("QQ", 1, 0))])
    cut = f.since(22, numbers("i", 1)), numbers("qq", -3, 2), f.since(3, numbers("i", 1)), f.since(27, numbers("i", 1))
    total = f.since(27, numbers("i", 1)), numbers("i", 0), "Sum", f.since(24, b"\0")
    return {
        f.node("RowSlice", kept, fields=cut): x[..., 1:3],
        f.node("Transpose", "x", fields=[f.since(3, numbers("ii", 1, 2))]): x.swapaxes(-1, -2),
        f.node("RowStack", "x", "x", fields=[f.since(3, numbers("i", 1))]): np.concatenate([x, x], -1),
        f.node("RowRepeat", "x", fields=[numbers("Q", 2)]): np.concatenate([x, x], 2),
        f.node("Reshape", "x", fields=(numbers("ii", 1, 3), (2, 0))): x.reshape(2, 3, 2, 6, 2),
        f.node("LegacyReshape", "x", fields=(numbers("Q", 24), (2, 6, 2))): x.reshape(2, 3, 2, 6, 2),
        f.node("ReduceElements", "x", fields=total): x.sum((2, 3, 4))[..., None],
        f.node("SumColumnElements", "x"): x.sum((2, 3, 4))[..., None],
    }


@case(31)
def cutting(f):
    x, _, square = f.input("x", 5, 4, 2), f.input("like", 2, 3, 2), f.draw(5, 5)
    diagonal = f.node("Reshape", f.node("Diagonal", f.parameter(square)), fields=(numbers("ii", 1, 0), (5,)))
    return {
        f.node("Crop", "x", "like", fields=[numbers("dd", 2, 1)]): x[..., 1:4, 2:4],
        f.node("Slice", "x", fields=[numbers("iqqiiqqii", 2, 1, 4, 1, 3, 0, 3, 2, -1)]): x[..., 2::-1, 1::3],
        f.node("TransposeDimensions", "x", fields=[numbers("ii4Q", 0, 0, 3, 1, 2, 0)]): np.moveaxis(x, 4, 2),
        f.node("TransposeDimensions", "x", fields=[numbers("ii", 1, 4)]): np.moveaxis(x, 4, 2)[..., None],
        f.node("RowStack", "x", "x", fields=[numbers("i", 4)]): np.stack([x, x], 2),
        f.node("ReduceElements", "x", fields=(numbers("3i", 2, 1, 3), "Max", b"\0")): x.max((2, 4)),
        f.node("Plus", "x", diagonal): x + np.diag(square),
    }


@case(1, 4, 5, 9, 18, 20, 21, 23)
def planar_convolution(f):
    x, w = f.input("x", 2, 7, 6), f.draw(2, 4, 3, 5)  # As HWC weights lie: channel, width, height, map.
    outputs = {}
    for pad in (False, True):
        cells = windows(from_hwc(x), (4, 3), (2, 1), *([(2, 1), (1, 1)] if pad else []))
        name = f.planar_convolution(f.parameter(w.reshape(24, 5)), "x", (4, 3), (2, 1), 5, pad, HWC)
        outputs[name] = to_hwc(np.einsum("btcxyij,cijm->btmxy", cells, w))
    z, w = f.input("z", 7, 6, 2), f.draw(5, 2, 3, 4)
    name = f.planar_convolution(f.parameter(w.reshape(24, 5)), "z", (4, 3), (2, 1), 5, False, CHW)
    return outputs | {name: np.einsum("btcyxij,mcij->btmyx", windows(z, (3, 4), (1, 2)), w)}


@case(1, 31)
def hwc_pooling(f):
    cells = windows(from_hwc(f.input("x", 3, 7, 5)), (3, 2), (2, 1))
    fields = [numbers("II3Q", 3, HWC, 2, 2, 1)]
    return {
        f.node("MaxPooling", "x", fields=fields, name="largest"): to_hwc(cells.max((5, 6))),
        f.node("AveragePooling", "x", fields=fields, name="mean"): to_hwc(cells.mean((5, 6))),
    }


@case(5, 31)
def short_lists_of_settings(f):
    """A kernel of two axes spans the channels in a convolution, and leaves them alone in a pooling."""
    x, w = f.input("x", 5, 4, 2), f.draw(3, 2, 3, 3)
    cells = windows(x, (3, 3), (1, 1), (1, 1), (1, 1))
    return {
        f.convolution(f.parameter(w), "x", (3, 3), (1,), 3, auto=[True]): np.einsum("btcyxij,mcij->btmyx", cells, w),
        f.node("Pooling", "x", fields=[f.window((3, 2), (2,), pool=1)]): windows(x, (2, 3), (2, 2)).max((5, 6)),
    }


@case(20)
def unshared_kernels(f):
    x, w, rows = f.input("x", 4, 3, 2), f.draw(3, 2, 3, 2, 2, 2), f.draw(3, 2, 2, 2, 2)
    cells = windows(x, (2, 2), (1, 1))
    settings = "x", (2, 2, 2), (1, 1, 2), 3
    everywhere = f.convolution(f.parameter(w.reshape(18, 8)), *settings, shared=[False, False, True])
    by_row = f.convolution(f.parameter(rows.reshape(6, 8)), *settings, shared=[True, False, True])
    return {
        everywhere: np.einsum("btcyxij,myxcij->btmyx", cells, w),
        by_row: np.einsum("btcyxij,mycij->btmyx", cells, rows),
    }


@case(4, 6, 12, 13, 19, 20)
def batch_normalization(f):
    x, epsilon, outputs = f.input("x", 3, 2, 4), 0.05, {}
    for spatial, shape in ((True, (4, 1, 1)), (False, (4, 2, 3))):
        scale, bias, mean, spread = statistics = [f.draw(*shape, low=0.5, high=2) for _ in range(4)]
        inputs = [f.parameter(values.reshape(1, -1)) for values in statistics]
        inputs += [f.parameter(9.0)] if f.version >= 19 else []
        if f.version < 6:
            fields = numbers("ii??diQd?", 0x10003, 0x10003, True, spatial, 1, CHW, 9, epsilon, True)
        else:
            fields = numbers("?ddi?d?" if f.version == 19 else "?ddiQd?", spatial, 0, 0, CHW, 1, epsilon, True)
        variance = spread if f.version >= 13 else spread**-2 + epsilon
        y = (x - mean) / np.sqrt(variance + epsilon) * scale + bias
        outputs[f.node("BatchNormalization", "x", *inputs, fields=[fields])] = y
    return outputs


def _recurrence(f, kind):
    """The delay stores the shape [2], and the bias makes it [2, 1]."""
    x, w, bias, initial = f.input("x", 2), f.draw(2, 2), f.draw(1, 2), 0.3 if f.version >= 2 else 0.1
    back = f.times(f.parameter(w), f.delay(kind, "h", size=2, initial=initial))
    f.node("Tanh", f.node("Plus", f.node("Plus", "x", back), f.parameter(bias)), name="h")
    h = np.zeros((2, 3, 1, 2))
    for row, length in enumerate(LENGTHS):
        state = np.full((1, 2), initial)
        for step in range(length)[:: -1 if kind == "FutureValue" else 1]:
            state = h[row, step] = np.tanh(x[row, step] + state @ w + bias)
    return {"h": h}


@case(1, 2, 4, 31)
def recurrence(f):
    return _recurrence(f, "Delay")


@case(6, 7, dtype="float64")
def backward_recurrence_in_float64(f):
    return _recurrence(f, "FutureValue")


@case(10, 11)
def last_step(f):
    """As BrainScript's library spells it. The result is a sequence of one step."""
    x, zeros = f.input("x", 3), f.node("ReconcileMBLayout", f.parameter(0.0), "x")
    steps = f.node("Where", f.delay("FutureValue", zeros, size=1, initial=1), fields=[f.since(11, "WhereNodeAxis")])
    last = f.node("GatherPacked", f.node("PackedIndex", "x", steps), "x", name="last")
    return {last: x[[0, 1], LENGTHS - 1][:, None], "last.lengths": np.array([1, 1])}


@case(31)
def criteria(f):
    scores, labels = f.input("x", 5), f.input("labels", 5)
    labels[:] = np.eye(5)[[[0, 3, 1], [4, 2, 2]]]
    column = f.node("Plus", "x", f.parameter(np.zeros((1, 5))))
    scores, labels, w = scores[INSIDE], labels[INSIDE], f.draw(3, 2)
    loss = (np.log(np.exp(scores).sum(1)) - (labels * scores).sum(1)).sum()
    higher = (scores > (labels * scores).sum(1, keepdims=True)).sum(1)
    return {
        f.node("CrossEntropyWithSoftmax", "labels", column): loss,
        f.node("CrossEntropy", "labels", f.node("Softmax", column)): loss,
        f.node("SquareError", "labels", column): ((labels - scores) ** 2).sum(),
        f.node("ErrorPrediction", "labels", column): float((higher >= 1).sum()),
        f.node("ErrorPrediction", "labels", column, f.parameter([[3.0]])): float((higher >= 3).sum()),
        f.node("SumElements", "x"): scores.sum(),
        f.node("MatrixL1Reg", f.parameter(w)): abs(w).sum(),
        f.node("MatrixL2Reg", f.parameter(w)): np.linalg.norm(w),
    }
