"""Changes at exactly one node. Each says what it did, or gives None where it does not apply.

Whether a change does any harm is for truth.py to say.
"""

import numpy as np
from onnx import helper
from onnx.numpy_helper import to_array

from tests.mutation import editing
from tests.mutation.editing import attributes, constants, pick
from tests.support.tampering import bodies, set_attribute, subgraphs

LOOK_ALIKES = (
    ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Erf", "Abs", "Neg", "Softsign"),
    ("Add", "Sub", "Mul", "Max"),
    ("Div", "Mul"),
    ("MaxPool", "AveragePool"),
    ("GlobalAveragePool", "GlobalMaxPool"),
    ("Softmax", "LogSoftmax"),
    ("ReduceMean", "ReduceSum", "ReduceMax"),
    ("ArgMax", "ArgMin"),
    ("Greater", "Less"),
    ("QLinearAdd", "QLinearMul"),
)
OTHER_ATTRIBUTES = {
    "LeakyRelu": {"alpha": (0.01, 0.2)},
    "Gemm": {"alpha": (0.5, 1.1), "beta": (0.0, 2.0), "transB": (0, 1)},
    "Softmax": {"axis": (0, -2)},
    "LogSoftmax": {"axis": (0, -2)},
    "LayerNormalization": {"epsilon": (1e-2, 0.5)},
    "BatchNormalization": {"epsilon": (1e-2, 0.5)},
    "Conv": {"pads": ([2, 2, 0, 0], [0, 1, 2, 1])},
    "QLinearConv": {"pads": ([2, 2, 0, 0],)},
    "ConvInteger": {"pads": ([2, 2, 0, 0],)},
    "MaxPool": {"kernel_shape": ([1, 1], [2, 1]), "storage_order": (1,)},
    "AveragePool": {"kernel_shape": ([1, 1], [2, 1])},
    "Transpose": {"perm": ([0, 1], [0, 1, 2, 3])},
    "ArgMax": {"select_last_index": (1,)},
    "TopK": {"largest": (0,)},
    "GRU": {"linear_before_reset": (1,), "direction": ("reverse",)},
    "LSTM": {"clip": (0.5,), "direction": ("reverse",)},
    "RNN": {"activations": (["Relu"],), "direction": ("reverse",)},
    "DequantizeLinear": {"axis": (0, 1)},
}
# The places of the scales among a node's inputs. Zero points are the small integer tensors.
SCALES = {
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "MatMulNBits": (2,),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), (1, 4, 6)),
    "QGemm": (1, 4, 7),
}
ZERO_POINTS = {op_type: tuple(place + 1 for place in places) for op_type, places in SCALES.items()}
ZERO_POINTS |= dict.fromkeys(("MatMulInteger", "ConvInteger"), (3,))


def other_operator(model, body, node, rng):
    group = next((group for group in LOOK_ALIKES if node.op_type in group), None)
    if group is None:
        return None
    if group is LOOK_ALIKES[0]:
        del node.attribute[:]
    node.op_type = pick(rng, (op_type for op_type in group if op_type != node.op_type))
    return f"becomes {node.op_type}"


def other_attribute(model, body, node, rng):
    if node.op_type not in OTHER_ATTRIBUTES:
        return None
    name, values = pick(rng, OTHER_ATTRIBUTES[node.op_type].items())
    value = pick(rng, values)
    set_attribute(node, name, value)
    return f"gets {name}={value}"


def other_distribution(model, body, node, rng):
    if not node.op_type.startswith("Random"):
        return None
    old = attributes(node)
    size = old.get("scale", old.get("high", 1.0))
    op_type, settings = pick(
        rng,
        (
            ("RandomNormalLike", {"mean": size, "scale": 3 * size}),
            ("RandomNormalLike", {"mean": -size, "scale": size}),
            ("RandomUniformLike", {"low": -2 * size, "high": 2 * size}),
        ),
    )
    kept = {name: old[name] for name in ("seed", "dtype") if name in old}
    node.CopyFrom(helper.make_node(op_type, node.input, node.output, node.name, **settings, **kept))
    return f"becomes {op_type} {settings}"


def change_input(model, body, node, rng, places, change):
    """Change a stored input, for this node alone. `change` works in place and says what it did."""
    stored = constants(model)
    places = [place for place in places if place < len(node.input) and node.input[place] in stored]
    if not places:
        return None
    place = pick(rng, places)
    name = node.input[place]
    array = to_array(stored[name]).copy()
    what = change(array, rng)
    if what and len(editing.readers(model, name)) == 1:
        editing.overwrite(stored[name], array)
    elif what:
        node.input[place] = editing.store(body, f"{name}_own", array)
    return what and f"input {place} {list(array.shape)}: {what}"


def some_part(array, rng):
    """A view of the array, and what it is."""
    kind = pick(rng, ("element", "row", "channel", "block", "whole")) if array.size > 1 else "whole"
    index = [slice(start, start + 1) for start in map(rng.integers, array.shape)]
    if kind == "block":
        axis = int(np.argmax(array.shape))
        start = index[axis].start // 16 * 16
        index[axis] = slice(start, start + 16)
    chosen = {"row": index[:1], "channel": [..., *index[-1:]], "whole": [...]}.get(kind, index)
    return array[tuple(chosen)], kind


def damage(part, whole, rng):
    how = pick(rng, ("zeroed", "negated", "scaled", "redrawn"))
    if how == "redrawn":
        part[...] = rng.choice(whole.ravel(), part.shape)
    elif how == "negated":
        part[...] = ~part if part.dtype.kind == "u" else -part
    else:
        factor = 0 if how == "zeroed" else pick(rng, (0.5, 1.1, 2, 8) if part.dtype.kind == "f" else (0.5,))
        part[...] = part * factor
        how = f"times {factor}"
    return how


def other_weight(model, body, node, rng):
    def change(array, rng):
        if array.dtype in (np.int64, np.bool_):
            return None
        part, kind = some_part(array, rng)
        return f"{kind} {damage(part, array, rng)}"

    parameters = SCALES.get(node.op_type, ()) + ZERO_POINTS.get(node.op_type, ())
    return change_input(model, body, node, rng, sorted(set(range(len(node.input))) - set(parameters)), change)


def other_table_row(model, body, node, rng):
    """Two rows in three are not read by the input that nodewise gets."""

    def change(table, rng):
        row = rng.integers(len(table))
        return f"table row {row} {damage(table[row : row + 1], table, rng)}"

    return change_input(model, body, node, rng, [0], change) if node.op_type == "Gather" else None


def other_scale(model, body, node, rng):
    def change(array, rng):
        (part, kind), factor = some_part(array, rng), pick(rng, (0.25, 0.5, 1.5, 2, 8))
        part *= factor
        return f"scale, {kind} times {factor}"

    return change_input(model, body, node, rng, SCALES.get(node.op_type, ()), change)


def other_zero_point(model, body, node, rng):
    def change(array, rng):
        (part, kind), bit = some_part(array, rng), pick(rng, (4, 8, 32, 64))
        part ^= bit
        return f"zero point, {kind} xor {bit}"

    return change_input(model, body, node, rng, ZERO_POINTS.get(node.op_type, ()), change)


def other_trip_count(model, body, node, rng):
    def change(count, rng):
        count -= 1
        return "one trip fewer"

    return change_input(model, body, node, rng, [0], change) if node.op_type == "Loop" else None


def swapped_operands(model, body, node, rng):
    if node.op_type == "If":
        first, second = node.attribute
        first.name, second.name = second.name, first.name
        return "has its branches swapped"
    places = {"Sub": 0, "Div": 0, "MatMul": 0, "Where": 1, "LayerNormalization": 1, "BatchNormalization": 2}
    place = (places | dict.fromkeys(("LSTM", "GRU", "RNN"), 1)).get(node.op_type)
    if place is None:
        return None
    node.input[place], node.input[place + 1] = node.input[place + 1], node.input[place]
    return f"has inputs {place} and {place + 1} swapped"


def rewired(model, body, node, rng):
    """Read another node of the same operator as the right one, which tends to have the right shape."""
    made_by = editing.producers(body)
    earlier = list(body.node)[: list(body.node).index(node)]
    options = [
        (place, other.output[0])
        for place, name in enumerate(node.input)
        for other in earlier
        if name in made_by and other.op_type == made_by[name].op_type != "Constant" and name not in other.output
    ]
    if not options:
        return None
    place, node.input[place] = pick(rng, options)
    return f"reads {node.input[place]} as input {place}"


def dropped(model, body, node, rng):
    keep_shape = (*LOOK_ALIKES[0], *LOOK_ALIKES[1], "Div", "Sqrt", "Clip", "Softmax", "Conv", "QLinearAdd")
    if node.op_type not in keep_shape and not node.op_type.endswith("Normalization"):
        return None
    reader = editing.only_reader(body, node.output[0])
    if reader and not subgraphs(reader):
        reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
        body.node.remove(node)
    else:
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:1], node.name))
    return "is dropped"


FAULTS = (
    *(other_operator, other_attribute, other_distribution, other_trip_count, swapped_operands, rewired, dropped),
    *(other_weight, other_weight, other_weight, other_table_row, other_scale, other_zero_point),
)


def holders(model, body):
    """The nodes through which a body is reached, innermost first."""
    for outer in bodies(model):
        for node in outer.node:
            if node.op_type == body.name or body in subgraphs(node):
                return [node, *holders(model, outer)]
    return []


def spoil(model, rng):
    """Change the model in place. Gives a description, and the names that count as naming the node."""
    sites = [(body, node) for body in bodies(model) for node in body.node if node.domain != editing.LOCAL_DOMAIN]
    while True:
        fault = pick(rng, FAULTS)
        for body, node in (sites[place] for place in rng.permutation(len(sites))):
            around = holders(model, body) if body is not model.graph else []
            label = " in ".join(f"{each.op_type} {each.name}".strip() for each in (node, *around))
            names = {name for each in (node, *around) for name in (each.name, *each.output) if name}
            if fault is dropped:
                names |= {reader.name for reader in editing.readers(model, node.output[0]) if reader.name}
            if what := fault(model, body, node, rng):
                return f"{label} {what}", names
