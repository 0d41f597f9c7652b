"""Seeded random CNTK graphs, built as the dictionaries that a file is read into."""

import numpy as np

from nodewise.engine.arrays.device import CPU
from nodewise.engine.cntk.ops.stack import GATES
from nodewise.engine.cntk.v2.dictionary import ALL_AXES, BATCH_AXIS, DATA_TYPES, DYNAMIC_AXIS, Axis, StoredTensor
from nodewise.engine.cntk.v2.reader import OPERATORS, read_graph
from nodewise.engine.errors import InputError
from nodewise.engine.formats.model import Model
from nodewise.engine.interpret.run import run_model

AXES = [Axis(DYNAMIC_AXIS, "steps"), Axis(DYNAMIC_AXIS, BATCH_AXIS)]
FREE = -3
MOST_CELLS = 400


class Draft:
    def __init__(self, seed, data_type=1):
        self.random, self.data_type = np.random.default_rng(seed), data_type
        self.variables, self.functions, self.sample = [], [], {}
        self.lengths = self.random.integers(1, 6, self.pick(1, 2, 3))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _variable(self, kind, shape, rank, **more):
        uid = f"{kind}{len(self.variables)}"
        record = {"uid": uid, "shape": tuple(shape), "dynamic_axis": AXES[2 - rank :], "data_type": self.data_type}
        self.variables.append(record | more)
        return uid

    def input(self, shape, rank, free=False):
        """A sequence is padded beyond its longest, and its gaps hold NaN."""
        uid = self._variable("Input", [*shape[:1], *([FREE] * len(shape[1:]) if free else shape[1:])], rank)
        values = self.random.normal(size=(*(len(self.lengths), self.lengths.max() + 1)[:rank], *shape))
        if rank == 2:
            values[np.arange(values.shape[1]) >= self.lengths[:, None]] = np.nan
            self.sample[f"{uid}.lengths"] = self.lengths
        self.sample[uid] = values.astype(DATA_TYPES[self.data_type])
        return uid

    def weights(self, *shape, value=None):
        tensor = StoredTensor(DATA_TYPES[self.data_type], shape, b"")
        values = self.random.normal(0, 0.5, shape) if value is None else np.full(shape, value)
        tensor.data = values.astype(tensor.stored_type).tobytes()
        return self._variable("Parameter", shape, 0, value=tensor)

    def apply(self, op, *inputs, **attributes):
        uid = f"{op}{len(self.functions)}"
        code = {} if op == "UserFunction" else {"op": OPERATORS.index(op)}
        self.functions.append({"uid": uid, "inputs": list(inputs), "attributes": attributes} | code)
        return f"{uid}_Output_0"

    def model(self, *outputs):
        root = {"uid": "Root", "op": OPERATORS.index("Combine"), "inputs": list(outputs)}
        record = {"root": "Root", "inputs": self.variables, "primitive_functions": [*self.functions, root]}
        return Model("drawn.cntk", "cntk-v2", "", read_graph(record, "drawn.cntk"))

    def sample_for(self, model):
        return {port.name: self.sample[port.name] for port in model.graph.inputs}

    def axis(self, shape):
        return Axis(int(self.random.integers(max(len(shape), 1))))


def elementwise(d, x, shape, other):
    if d.pick(True, False):
        return d.apply(d.pick("Tanh", "StableSigmoid", "ReLU", "ELU", "Abs", "Softmax", "LogSoftmax", "Sin"), x)
    second = d.pick(other, d.weights(*(d.pick(1, size) for size in shape[d.pick(0, 1) :])))
    return d.apply(d.pick("Plus", "Minus", "ElementTimes", "LogPlus"), *d.pick((x, second), (second, x)))


def product(d, x, shape, other):
    return d.apply("Times", d.weights(*shape[d.pick(0, -1) :], d.pick(1, 3)), x, outputRank=1)


def moved(d, x, shape, other):
    cut = {"beginIndex": d.pick(0, 1, -2), "endIndex": d.pick(0, -1), "sliceStrides": d.pick(1, 2, -1)}
    ends = {key: [d.pick(0, 1) for _ in shape] for key in ("paddingHead", "paddingFoot")}
    op, inputs, attributes = d.pick(
        ("Slice", [x], {"axis": d.axis(shape), **cut}),
        ("Splice", [x, d.pick(x, other)], {"axis": d.axis(shape)}),
        ("TransposeAxes", [x], {"axis1": d.axis(shape), "axis2": d.axis(shape)}),
        ("Reshape", [x], {"newShape": d.pick((-1,), (1, -1), (-1, 1))}),
        ("Pad", [x], {"paddingMode": d.pick(0, 2), "paddingConstantValue": 0.5, **ends}),
    )
    return d.apply(op, *inputs, **attributes)


def reduction(d, x, shape, other):
    axis = d.pick(d.axis(shape), d.axis(shape), Axis(ALL_AXES))
    name = d.pick("Sum", "Mean", "Max", "Min", "LogSum")
    return d.apply("ReduceElements", x, axis=axis, reductionOpName=name, reductionKeepDimensions=d.pick(True, False))


def windowed(d, x, shape, other):
    if len(shape) < 2:
        raise ValueError("no image")
    kernel, strides, lower, upper = (
        tuple(d.pick(*sizes) for _ in shape[1:]) for sizes in ((1, 2, 3), (1, 2, 3, 4), (0, 0, 1), (0, 0, 1))
    )
    automatic = [d.pick(True, False) for _ in shape[1:]] + [False]  # As stored, so with the channels last.
    shared = {"strides": (1, *strides), "autoPadding": automatic, "lowerPad": (0, *lower), "upperPad": (0, *upper)}
    kind = d.pick("pool", "plain", "transposed")
    if kind == "pool":  # Counting the padding keeps a window that lies wholly in it finite.
        return d.apply("Pooling", x, poolingType=1, includePad=True, poolingWindowShape=kernel, **shared)
    w = d.weights(2, shape[0], *kernel) if kind == "plain" else d.weights(shape[0], 2, *kernel)
    return d.apply("Convolution", w, x, transpose=kind != "plain", **shared)


def delay(d, x, shape, other):
    return d.apply(d.pick("PastValue", "FutureValue"), x, d.weights(), offset=d.pick(1, 2))


def loop(d, x, shape, other):
    state = d.apply(d.pick("PastValue", "FutureValue"), None, d.weights(), offset=d.pick(1, 1, 2))
    record = d.functions[-1]
    if shape:
        state = d.apply("Times", d.weights(shape[-1], shape[-1]), state, outputRank=1)
    record["inputs"][0] = d.apply(d.pick("Tanh", "Sin"), d.apply(d.pick("Plus", "Minus"), x, state))
    return record["inputs"][0]


def stack(d, x, shape, other):
    kind, layers, directions, hidden = d.pick(*GATES), d.pick(1, 2), d.pick(1, 2), 2
    widths = [int(np.prod(shape)), hidden * directions][:layers]
    w = d.weights(sum(directions * GATES[kind] * hidden * (width + hidden + 2) for width in widths))
    settings = {"hiddenSize": hidden, "numLayers": layers, "bidirectional": directions == 2, "recurrentOp": kind}
    return d.apply("OptimizedRNNStack", x, w, **settings)


def last_step(d, x, shape, other):
    zeros = d.apply("ReconcileDynamicAxis", d.weights(value=0), x)
    flags = d.apply(d.pick("PastValue", "FutureValue"), zeros, d.weights(value=1), offset=1)
    return d.apply("GatherPacked", x, d.apply("PackedIndex", x, d.apply("Where", flags, newDynamicAxes=AXES[1:])))


def unpacked(d, x, shape, other):
    return d.apply("UnpackSequence", x, sequenceUnpackPaddingValue=0.25, sequenceUnpackSuppressMaskOutput=True)


STATIC = [elementwise, elementwise, product, moved, moved, reduction, windowed, windowed]
SEQUENTIAL = [delay, loop, loop, stack, last_step, unpacked]


def random_model(seed, size=7):
    """A model and a sample. Steps are drawn blindly, and one that the engine finds no fit for is dropped."""
    d = Draft(seed, data_type=2 if seed % 5 == 4 else 1)
    shapes = [d.pick((3,), (2, 6), (2, 5, 7), (2, 5, 7)), (3,)]
    tensors = [(d.input(shapes[0], d.pick(1, 2, 2), free=seed % 3 == 0), shapes[0]), (d.input((3,), 1), (3,))]
    ranks = d.model(*(name for name, _ in tensors)).graph.dynamic_ranks
    while len(tensors) < size + 2:
        (x, shape), kept = d.pick(tensors[0], *tensors[-2:], tensors[-1]), len(d.functions)
        try:
            y = d.pick(*STATIC, *(SEQUENTIAL if ranks[x] == 2 else ()))(d, x, shape, d.pick(*tensors)[0])
            model = d.model(y)
            value, ranks = run_model(model, d.sample_for(model), CPU)[y], ranks | model.graph.dynamic_ranks
        except (InputError, ValueError):
            value = None
        if value is not None and 0 < value.size <= MOST_CELLS * len(d.lengths):
            tensors.append((y, value.shape[ranks[y] :]))
        else:
            del d.functions[kept:]
    model = d.model(*(name for name, _ in tensors[2:]))
    return model, d.sample_for(model)
