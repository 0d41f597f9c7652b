"""Damaging an ONNX model at random: a changed byte mostly ends at the parser, so fields are changed too."""

import contextlib
import copy

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

from nodewise.engine.arrays.device import CPU
from nodewise.engine.feeds.batches import read_batches, run_batch
from nodewise.engine.feeds.generated.trials import generate
from nodewise.engine.feeds.inputs import require_generable
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Options, Source
from tests.support.models import TINY, noise, parse

INTEGERS = (0, 1, 2, 3, 7, 9, 16, -1, -2, -9, 70, 2**31 - 1, 2**40, -(2**40), 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 1e38, np.inf, np.nan)
UNDECODABLE = "\x7f\x7f"  # Stands for two bytes of Latin-1, which protobuf does not let a program set.

FLOW = parse("""(float[2, 3] x, bool flag) => (float[2, 3] y, float[n, 2, 3] steps, float[m, 3] joined) {
    three = Constant <value = int64 {3}> ()  empty = SequenceEmpty ()
    last, all, steps = Loop (three, "", x, empty) <body = each (int64 i, bool on, float[2, 3] v, seq(float[]) s)
        => (bool on2, float[2, 3] w, seq(float[]) t, float[2, 3] u) {
            on2 = Identity (on)  w = local.Scaled <by = 0.5> (v)  t = SequenceInsert (s, w)  u = Softmax <axis = 1> (w)
    }>
    joined = ConcatFromSequence <axis = 0> (all)
    y = If (flag) <then_branch = yes () => (float[2, 3] a) { a = Relu (last) },
                   else_branch = no () => (float[2, 3] b) { b = Neg (x) }>
}
<domain: "local", opset_import: ["" : 18]>
Scaled <by> (p) => (q) { k = Constant <value_float: float = @by> ()  q = Mul (p, k) }
""")
FLOW.opset_import.add(domain="local", version=1)
LAYERS = parse(
    """(float[n, 2, 4, 4] x) => (float[n, 16, 4] y) {
        up = ConvTranspose <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0]> (up)
        moved = Transpose <perm = [0, 2, 3, 1]> (pooled)  rows = Reshape (moved, shape)
        q = QuantizeLinear (rows, scale)  dq = DequantizeLinear (q, scale)
        bent = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (dq, square)
        act = com.microsoft.QuickGelu <alpha = 1.7> (bent)
        y = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (act, rows, gain)
    }""",
    w=noise(2, 4, 3, 3),
    shape=np.array([0, 16, 4]),
    scale=np.float32(0.05),
    square=noise(4, 4),
    gain=noise(4),
)
SAMPLES = (onnx.load(TINY), FLOW, LAYERS)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _messages(inner)


def _value(field, words, draw):
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return draw.choice(["", f"a{UNDECODABLE}", draw.choice(words), draw.choice(words)])
        case FieldDescriptor.TYPE_BYTES:
            return draw.choice([b"", b"\xe9", b"linear", bytes(8), b"\xff" * 8])
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return draw.choice(FLOATS)
    return draw.choice(INTEGERS)


def _change(message, words, draw):
    filled = [field for field, _ in message.ListFields()]
    field = draw.choice(filled if filled and draw.random() < 0.9 else message.DESCRIPTOR.fields)
    held, choice = getattr(message, field.name), draw.random()
    if choice < 0.15 or (field.message_type and not (field.is_repeated and held)):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, _value(field, words, draw))
    elif not held:
        held.append(_value(field, words, draw))
    elif choice < 0.35:
        del held[draw.randrange(len(held))]
    elif choice < 0.55 or field.message_type:
        held.extend([copy.deepcopy(draw.choice(held))] * draw.choice([1, 1, 70]))
    else:
        held[draw.randrange(len(held))] = _value(field, words, draw)


def damaged(model, draw):
    """The bytes of the model with one or two changes."""
    model = copy.deepcopy(model)
    for _ in range(draw.choice([1, 1, 2])):
        messages = list(_messages(model))
        nodes = [message for message in messages if isinstance(message, onnx.NodeProto)]
        words = ["Conv", "Loop", *(word for node in nodes for word in (node.op_type, *node.input, *node.output))]
        weights = [4 if isinstance(message, onnx.NodeProto | onnx.AttributeProto) else 1 for message in messages]
        with contextlib.suppress(ValueError):  # The field cannot hold that value.
            _change(draw.choices(messages, weights)[0], words, draw)
    data = bytearray(model.SerializeToString().replace(UNDECODABLE.encode(), b"\xf6\xdf"))
    if data and draw.random() < 0.1:
        data[draw.randrange(len(data))] = draw.randrange(256)
    return bytes(data)


def run_alone(path, files=()):
    """The engine's results, on generated inputs if there are no files. onnxruntime may crash on such a model."""
    model = load_model(Source.local(path))
    if not files:
        require_generable(model)
    samples = read_batches(model, list(map(Source.local, files))) if files else generate(model, Options(), CPU).samples
    return [run_batch(model, sample, CPU) for sample in samples]
