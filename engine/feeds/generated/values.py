"""The values that may suit an input, most likely first, from how the graph uses it and from its name."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from nodewise.engine.feeds.generated.uses import Use
from nodewise.engine.ir.graph import CNTK_DOMAIN, HostArray, Port, Shape
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import Trait, traits_of

COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# For an operator's input that holds indices: the input that holds the table.
TABLES = {
    **dict.fromkeys((("Gather", 1), ("GatherElements", 1), ("GatherBlockQuantized", 1)), 0),
    **{(op, 0): 2 for op in ("EmbedLayerNormalization", "QEmbedLayerNormalization")},
    **{(op, 1): 4 for op in ("EmbedLayerNormalization", "QEmbedLayerNormalization")},
}
LENGTHS = {("RNN", 4), ("GRU", 4), ("LSTM", 4), ("DynamicQuantizeLSTM", 4), ("ReverseSequence", 1)}
FEW = 4  # An input with so few elements is a setting, such as a speed or a sample rate, and no data.
MOST_CONSTANTS = 4


@dataclass(frozen=True)
class Draw:
    random: np.random.Generator
    shape: Shape
    lengths: Sequence[int]  # Those of the other inputs' axes, the likeliest to be time first.


@dataclass(frozen=True)
class Fill:
    words: str
    make: Callable[[Draw], HostArray]


def _uniform(low: float, high: float) -> Fill:
    return Fill(f"from {low:g} to {high:g}", lambda draw: draw.random.uniform(low, high, draw.shape))


def _below(count: int) -> Fill:
    return Fill(f"integers below {count}", lambda draw: draw.random.integers(0, count, draw.shape))


def _constant(value: float) -> Fill:
    return Fill(f"{value:g}", lambda draw: np.full(draw.shape, value))


def _among(values: Sequence[object]) -> Fill:
    return Fill("values that the model names", lambda draw: draw.random.choice(np.array(values), draw.shape))


def _row_lengths(rows: int, longest: int) -> HostArray:
    """The first row is full, and the others lose up to half."""
    return np.linspace(longest, (longest + 1) // 2, rows).astype(np.int64)


def _mask(draw: Draw) -> HostArray:
    if len(draw.shape) < 2:
        return np.ones(draw.shape)
    lengths = _row_lengths(draw.shape[0], draw.shape[-1]).reshape(-1, *[1] * (len(draw.shape) - 1))
    return np.broadcast_to(np.arange(draw.shape[-1]) < lengths, draw.shape)


def _lengths(choice: int) -> Fill:
    def make(draw: Draw) -> HostArray:
        longest = draw.lengths[choice % len(draw.lengths)] if draw.lengths else 8
        return _row_lengths(math.prod(draw.shape), longest).reshape(draw.shape)

    return Fill("lengths", make)


def _sentences(words: Sequence[str]) -> Fill:
    def make(draw: Draw) -> HostArray:
        drawn = draw.random.choice(np.array(words), (math.prod(draw.shape), 8))
        return np.array([" ".join(row) for row in drawn]).reshape(draw.shape)

    return Fill("words that the model knows", make)


NORMAL = Fill("standard normal", lambda draw: draw.random.standard_normal(draw.shape))
DIVISORS = Fill("integers from 1 to 4", lambda draw: draw.random.integers(1, 5, draw.shape))
MASK = Fill("a mask", _mask)
POSITIONS = Fill("positions", lambda draw: np.broadcast_to(np.arange(math.prod(draw.shape[-1:])), draw.shape or (1,)))
# For the domains of Log and Sqrt, of Acos and Atanh, and of Acosh. The last two take other branches, or overflow less.
OTHER_FLOATS = (_uniform(0.5, 1.5), _uniform(0.05, 0.95), _uniform(1.5, 3), _uniform(-1.5, -0.5), _uniform(-0.01, 0.01))


def fills_for(port: Port, uses: Sequence[Use], words: Sequence[str]) -> list[Fill]:
    """`words` are the strings in the model's attributes."""
    if port.dtype.kind == "O":
        known = [*(value for use in uses for value in _named(use) if isinstance(value, str))] or words or ["a", "b"]
        splits = any(use.op in ("Tokenizer", "StringSplit") for use in uses)
        return [_sentences(words or known) if splits else _among(known)]
    sizes = [size if isinstance(size, int) else FEW + 1 if axis else 1 for axis, size in enumerate(port.shape or ())]
    is_setting = math.prod(sizes) <= FEW and all(isinstance(size, int) for size in port.shape or ())
    if port.dtype.kind == "b":
        return [_constant(1), _constant(0)] if is_setting else [*[MASK] * _is(port, "mask"), _below(2), _constant(0)]
    fills = [*_by_role(port, uses, sizes), *(_sides(port, uses) if is_setting else ())]
    if is_float(port.dtype):
        return [*fills, *[OTHER_FLOATS[0]] * is_setting, NORMAL, *OTHER_FLOATS]
    if not is_setting and len(named := _categories(uses)) > 2:
        fills.append(_among(named))
    if port.dtype.itemsize == 1 and len(sizes) > 2:  # Pixels.
        fills.append(_below(ml_dtypes.iinfo(port.dtype).max + 1))
    return [*fills, *[_constant(1)] * is_setting, _below(2), _constant(0), _constant(1), _lengths(0), _constant(2)]


def _is(port: Port, pattern: str) -> bool:
    return re.search(pattern, port.name, re.IGNORECASE) is not None


def _by_role(port: Port, uses: Sequence[Use], sizes: Sequence[int]) -> Iterator[Fill]:
    rows = [count for use in uses if (count := _rows(use))]
    if _is(port, "mask") and not rows:
        yield from (MASK, _constant(1))
    if not is_float(port.dtype):
        if _is(port, "position|pos_ids"):
            yield POSITIONS
        is_named = _is(port, r"len(gth)?s?(\b|_)") and math.prod(sizes[1:]) == 1
        if is_named or any((use.op, use.position) in LENGTHS or _bounds_a_range(use, sizes) for use in uses):
            yield from map(_lengths, range(3))
        if not rows and any(use.op in ("Div", "Mod") and use.position == 1 for use in uses):
            yield DIVISORS
    if rows:
        yield _below(min(rows))
    if any(use.node.domain == CNTK_DOMAIN and use.op in ("Gather", "OneHot", "Where") for use in uses):
        yield _below(2)  # CNTK holds indices and flags as floats.


def _rows(use: Use) -> int | None:
    if use.op == "OneHot" and use.position == 0 and use.node.domain != CNTK_DOMAIN:
        return None if (depth := use.weights[1]) is None else int(depth.item())
    place = TABLES.get((use.op, use.position)) if Trait.LOOKUP in traits_of(use.node) else None
    if place is None or place >= len(use.weights) or (table := use.weights[place]) is None or not table.ndim:
        return None
    axis = use.node.attributes.get("axis", use.node.attributes.get("gather_axis", 0))
    return int(table.shape[axis]) if use.node.domain != CNTK_DOMAIN and abs(axis) < table.ndim else None


def _bounds_a_range(use: Use, sizes: Sequence[int]) -> bool:
    """As in `arange(time) < lengths[:, None]`."""
    others = [weight for place, weight in enumerate(use.weights) if place != use.position]
    is_range = all(weight is None or weight.size > 1 for weight in others)
    return use.op in COMPARISONS - {"Equal"} and len(sizes) > 0 and math.prod(sizes[1:]) == 1 and is_range


def _compared(use: Use) -> list[float]:
    weights = (weight for weight in use.weights if weight is not None and weight.dtype.kind in "iuf")
    return [value for weight in weights for value in weight.ravel().tolist()] if use.op in COMPARISONS else []


def _sides(port: Port, uses: Sequence[Use]) -> list[Fill]:
    """A setting takes each constant that it is compared with, and a value on either side."""
    constants = list(dict.fromkeys(value for use in uses for value in _compared(use)))[:MOST_CONSTANTS]
    equal = [value for value in constants if any(use.op == "Equal" and value in _compared(use) for use in uses)]
    beside = [value + step for step in (1, -1) for value in constants]
    return [_constant(value) for value in dict.fromkeys([*equal, *beside]) if value >= 0 or port.dtype.kind != "u"]


def text_of(stored: bytes) -> str:
    return stored.decode(errors="replace")


def _named(use: Use) -> list[object]:
    """The keys and categories of an encoder."""
    keys = (values for key, values in use.node.attributes.items() if key.startswith(("keys_", "cats_")))
    return [text_of(value) if isinstance(value, bytes) else value for values in keys for value in values]


def _categories(uses: Sequence[Use]) -> list[object]:
    return list(
        dict.fromkeys(value for use in uses for value in (_compared(use) if use.op == "Equal" else _named(use)))
    )
