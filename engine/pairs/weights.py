"""Holding a derived region's weights to the original's directly, so that no input needs to reach them.

Exporters transpose weights, fold a normalisation into them, and move scales between layers. So two weights are related
if one is the other times a gain for each row and column. Whether that gain is right shows in the region's values.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.arrays.blocks import Box
from nodewise.engine.arrays.device import Device
from nodewise.engine.interpret.evaluate import Intercept, evaluate
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.interpret.walk import Inputs
from nodewise.engine.ir.graph import Node, Shape
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, ArrayModule, Tensor, holds_numbers
from nodewise.engine.ops.microsoft.block_weights import bnb4_weights, n_bits_weights
from nodewise.engine.ops.registry import tensor_of
from nodewise.engine.ops.traits import CODES, Trait, bodies_of, is_quantised, operator_of, traits_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.layouts import long_axes
from nodewise.engine.pairs.region import Region

Key = tuple[Node, int, float]  # A function's node reads other weights in each call, so their sum is part of it.
Axes = tuple[int | None, ...]  # Along which the gain may vary. None stands for one gain in all.

RELATIONS: tuple[Axes, ...] = ((), (None,), (1,), (0,), (0, 1), (1, 0))
PACKED = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
FLOAT32 = np.dtype(np.float32)
HALF = precision_of(np.dtype(np.float16))
ROUNDS = 2
FOLDING = 8  # The roundings that folding a normalisation may cost a weight.
# A large matrix is related in blocks of rows. Each has enough of them to show the gain of a column.
BLOCK_ELEMENTS, BLOCK_ROWS = 1 << 20, 256
SAMPLE, THINNED = 1 << 14, 64
BLOCK_SIZES = (256, 128, 64, 32, 16)  # Of weights that share a scale.


@dataclass(frozen=True)
class Weight:
    key: Key
    values: Array  # Real numbers, or codes if the scale is applied by a later node.
    step: Array  # Of its quantisation.
    rounding: tuple[float, float]  # The unit roundoff of its float type, and what underflow can cost.
    quantised: bool
    has_row_scales: bool = False  # It is a table of codes, and the region looks up something else for each row too.
    unread: Array | None = None  # Where it is multiplied by nothing but zeros, as behind a one-hot code.

    @property
    def node(self) -> Node:
        return self.key[0]

    @property
    def name(self) -> str:
        return self.node.inputs[self.key[1]]

    @property
    def is_table(self) -> bool:
        return Trait.LOOKUP in traits_of(self.node)


@dataclass(frozen=True)
class Relation:
    """The arrays are laid out as the original's weight."""

    ours: Weight
    theirs: Weight
    restored: Array  # The derived weight without its gain, and the original's where it is an outlier.
    clipped: Array
    outliers: int
    worst: int  # An outlier's place in the flattened weight.
    spread: float  # Nine in ten lie within this many steps.
    axes: Axes


def moving_codes(region: Region, random: np.random.Generator | None = None) -> Intercept:
    """Moves the code of each quantised weight by one step, or of a random half of them."""
    xp = region.device.xp

    def moved(node: Node, tensor: Tensor) -> Tensor:
        codes = tensor.data
        if is_float(tensor.dtype):
            signs = xp.asarray((random or np.random.default_rng(0)).choice([-1.0, 1.0], codes.shape))
            return Tensor(codes * (1 + precision_of(tensor.dtype).unit * signs), tensor.dtype)
        packed = operator_of(node) in PACKED and tensor.dtype == np.uint8
        lowest_bits = {2: 0x55, 4: 0x11}.get(node.attributes.get("bits", 4), 1) if packed else 1
        flips = (
            lowest_bits if random is None else xp.asarray(random.integers(0, 256, codes.shape, np.uint8) & lowest_bits)
        )
        return Tensor(codes ^ xp.asarray(flips).astype(codes.dtype), tensor.dtype)

    def intercept(node: Node, inputs: Inputs) -> Inputs:
        places = set(CODES.get(operator_of(node), ())).intersection(region.weight_places.get(node, ()))
        return [
            moved(node, t) if t and place in places and _are_codes(node, t) else t for place, t in enumerate(inputs)
        ]

    return intercept


def _are_codes(node: Node, tensor: Tensor) -> bool:
    if not holds_numbers(tensor.data) or tensor.dtype.kind == "b":
        return False
    if is_float(tensor.dtype):
        return tensor.dtype.itemsize == 1
    return tensor.data.dtype.kind != "f" and (tensor.dtype.itemsize == 1 or is_quantised(node))


def _matrices(region: Region) -> dict[Key, Tensor]:
    """The weights of its products and lookups, in the order of their use."""
    found: dict[Key, Tensor] = {}

    def intercept(node: Node, inputs: Inputs) -> Inputs:
        if bodies_of(node) or not traits_of(node) & (Trait.PRODUCT | Trait.LOOKUP):
            return inputs
        places = region.weight_places.get(node, ())
        if len(places) == len(node.reads):  # It only makes another weight.
            return inputs
        for place in places:
            tensor = inputs[place]
            if tensor and holds_numbers(tensor.data) and (not is_quantised(node) or place in CODES.get(node.op, ())):
                tensor = _unpacked(region.device, node, inputs) if operator_of(node) in PACKED else tensor
                if tensor.data.ndim > 1 and tensor.data.size > 1:
                    found[_key(node, place, tensor)] = tensor
        return inputs

    region.with_intercept(intercept).meet_weights()
    return found


def _key(node: Node, place: int, tensor: Tensor) -> Key:
    with np.errstate(all="ignore"):
        total = tensor.data.reshape(-1)[:: tensor.data.size // 4096 | 1].astype(np.float64).sum().item()
    return node, place, total if math.isfinite(total) else 0.0


def _unpacked(device: Device, node: Node, inputs: Inputs) -> Tensor:
    xp = device.xp
    arrays: list[Array] = [tensor.data if tensor else None for tensor in inputs]
    if node.op == "GatherBlockQuantized":
        rows = Tensor(xp.arange(arrays[0].shape[node.attributes.get("gather_axis", 0)]), np.dtype(np.int64))
        return tensor_of(evaluate(device, node, [inputs[0], rows, *inputs[2:]])[0])
    sizes = {key: node.attributes[key] for key in ("K", "N", "block_size")}
    if node.op == "MatMulBnb4":
        return Tensor(bnb4_weights(xp, *arrays[1:3], quant_type=node.attributes["quant_type"], **sizes), FLOAT32)
    return Tensor(n_bits_weights(xp, *arrays[1:5], bits=node.attributes.get("bits", 4), **sizes)[0], FLOAT32)


def weights_of(region: Region, unit: float = 0.0) -> list[Weight]:
    """`unit` is the roundoff of a narrower float that they may have passed through."""
    xp, plain = region.device.xp, _matrices(region)
    quantised = any(map(is_quantised, region.nodes))
    moved = list(_matrices(region.with_intercept(moving_codes(region))).values()) if quantised else []
    lookups = sum(Trait.LOOKUP in traits_of(node) and 0 in places for node, places in region.weight_places.items())
    weights = []
    for number, (key, tensor) in enumerate(plain.items()):
        own = precision_of(tensor.dtype if is_float(tensor.dtype) else FLOAT32)
        values = tensor.data if tensor.dtype == np.float64 else tensor.data.astype(xp.float32, copy=False)
        with np.errstate(all="ignore"):
            step = abs(moved[number].data.astype(values.dtype) - values) if len(moved) == len(plain) else xp.zeros(())
        # Converters to float16 raise tiny weights to twice its smallest number.
        rounding = max(own.unit, unit), 4 * max(own.floor, HALF.floor * (unit >= HALF.unit))
        scaled = not is_float(tensor.dtype) and lookups > 1
        weights.append(Weight(key, values, xp.broadcast_to(step, values.shape), rounding, bool(step.any()), scaled))
    return weights


def _summed_axis(weight: Weight) -> int | None:
    """The axis along which its product sums over the first input's channels."""
    node, rank = weight.node, weight.values.ndim
    if weight.key[1] != 1 or weight.values.shape[:2] != long_axes(weight.values.shape)[:2]:
        return None
    if operator_of(node) in ("MatMul", "Gemm") and rank == 2 and not node.attributes.get("transA"):
        return int(node.attributes.get("transB", 0))
    return 1 if operator_of(node) == "Conv" and node.attributes.get("group", 1) == 1 else None


def _with_unread_lines(region: Region, weight: Weight, axis: int) -> Weight | None:
    xp, shape = region.device.xp, weight.values.shape
    read = [xp.zeros(shape[axis], dtype=bool)]

    def intercept(node: Node, inputs: Inputs) -> Inputs:
        if node is weight.node and (data := inputs[0]):
            channels = xp.moveaxis(data.data, 1, -1) if node.op == "Conv" else data.data
            read[0] = read[0] | (channels != 0).reshape(-1, shape[axis]).any(axis=0)
        return inputs

    region.with_intercept(intercept).run()
    lines = read[0].reshape([-1 if each == axis else 1 for each in range(len(shape))])
    return replace(weight, unread=xp.broadcast_to(~lines, shape)) if lines.any() and not lines.all() else None


def relate(region: Region, theirs: Sequence[Weight]) -> tuple[list[Relation], list[Weight]]:
    """The relations to the weights of the original's region, and the derived weights that have none."""
    xp, ours = region.device.xp, weights_of(region) if theirs else []
    relations, unrelated = [], []
    with np.errstate(all="ignore"):
        for weight in theirs:
            laid = [(own, other) for own in ours for other in _layouts(weight, own.values.shape)]
            closest = max(laid, key=lambda pair: _correlation(xp, pair[0].values, pair[1].values), default=None)
            if closest and (relation := _in_blocks(xp, *closest)):
                axis = _summed_axis(relation.ours)
                if (
                    axis is not None
                    and axis in relation.axes
                    and (own := _with_unread_lines(region, relation.ours, axis))
                ):
                    relation = _in_blocks(xp, own, relation.theirs) or relation
                relations.append(relation)
            else:
                unrelated.append(weight)
    return relations, unrelated


def _layouts(weight: Weight, shape: Shape) -> Iterator[Weight]:
    sizes = long_axes(weight.values.shape)
    if sizes == long_axes(shape):
        yield replace(weight, values=weight.values.reshape(shape), step=weight.step.reshape(shape))
    if len(sizes) in (2, 3) and (*sizes[:-2], *sizes[:-3:-1]) == long_axes(shape):  # Also for each of two directions.
        values, step = (array.reshape(sizes).swapaxes(-1, -2).reshape(shape) for array in (weight.values, weight.step))
        yield replace(weight, values=values, step=step)


def _sample(array: Array) -> Array:
    return array.reshape(-1)[:: array.size // SAMPLE | 1]


def _correlation(xp: ArrayModule, a: Array, b: Array) -> float:
    """Of sizes, which a gain of either sign leaves in order, and of values, which a zero point does."""
    a, b = (finite(xp, _sample(x).astype(xp.float64)) for x in (a, b))

    def between(x: Array, y: Array) -> float:
        x, y = x - x.mean(), y - y.mean()
        found: float = (xp.dot(x, y) / xp.sqrt(xp.dot(x, x) * xp.dot(y, y))).item()
        return abs(found) if math.isfinite(found) else 0.0

    return max(between(a, b), between(abs(a), abs(b)))


def _part(weight: Weight, box: Box) -> Weight:
    """`box` runs along the axes that are longer than 1."""
    sizes = long_axes(weight.values.shape)
    unread = None if weight.unread is None else weight.unread.reshape(sizes)[box]
    return replace(
        weight, values=weight.values.reshape(sizes)[box], step=weight.step.reshape(sizes)[box], unread=unread
    )


def _in_blocks(xp: ArrayModule, ours: Weight, theirs: Weight) -> Relation | None:
    shape, (rows, *rest) = ours.values.shape, long_axes(ours.values.shape)
    restored, clipped = xp.empty((rows, *rest), ours.values.dtype), xp.empty((rows, *rest), bool)
    count, outliers, worst, spread = max(min(rows // BLOCK_ROWS, ours.values.size // BLOCK_ELEMENTS), 1), 0, 0, 0.0
    axes: Axes = ()
    for start, end in itertools.pairwise(rows * number // count for number in range(count + 1)):
        box = (slice(start, end),)
        parts = _part(ours, box), _part(theirs, box)
        found = _plainest_relation(xp, *parts)
        if theirs.quantised and (found is None or found.outliers):  # Many clipped weights bend the fit of a gain.
            found = _plainest_relation(xp, *parts, spare_ends=True) or found
        if found is None:
            return None
        restored[box], clipped[box] = found.restored, found.clipped
        worst = worst if outliers or not found.outliers else start * math.prod(rest) + found.worst
        outliers, spread = outliers + found.outliers, max(spread, found.spread)
        axes += found.axes
    return Relation(ours, theirs, restored.reshape(shape), clipped.reshape(shape), outliers, worst, spread, axes)


def _plainest_relation(xp: ArrayModule, ours: Weight, theirs: Weight, spare_ends: bool = False) -> Relation | None:
    # No input shows the gain of a row that is never read.
    free_rows = not theirs.is_table or theirs.has_row_scales
    best, parts = None, (_thinned(ours), _thinned(theirs)) if ours.values.size > SAMPLE else None
    for axes in (axes for axes in RELATIONS if free_rows or 0 not in axes):
        # Some rows and columns rule most relations out at little cost. Only a table can be wrong in most rows.
        if parts and not theirs.is_table and _relation(xp, *parts, axes, spare_ends) is None:
            continue
        found = _relation(xp, ours, theirs, axes, spare_ends)
        if found and (best is None or (found.outliers > 0, found.spread * 1.25) < (best.outliers > 0, best.spread)):
            best = found
        if best and not best.outliers and best.spread <= 0.5:
            break
    return best


def _thinned(weight: Weight) -> Weight:
    sizes = long_axes(weight.values.shape)
    return _part(weight, tuple(slice(None, None, -(-size // THINNED)) for size in sizes[:2]))


def _relation(xp: ArrayModule, ours: Weight, theirs: Weight, axes: Axes, spare_ends: bool) -> Relation | None:
    shape, sizes = ours.values.shape, (*long_axes(ours.values.shape), 1)
    w, v, step = (x.astype(xp.float64).reshape(*sizes[:2], -1) for x in (ours.values, theirs.values, theirs.step))
    step += FOLDING * theirs.rounding[0] * abs(v) + theirs.rounding[1]
    trust = xp.ones(v.shape)
    if axes and spare_ends:
        trust[_at_the_end_of_its_range(xp, v, 2 * v - v.mean(), theirs.step.reshape(v.shape))] = 1e-6
    gain, shift = _fit(xp, w, v, step, axes, theirs.quantised, trust) if axes else (xp.ones(()), xp.zeros(()))
    stored, wanted = v - shift, w * gain
    steps = (
        xp.where((v == w) | ((v != v) & (w != w)), 0.0, abs(stored - wanted) / step)
        if not axes
        else abs(stored - wanted) / step
    )
    steps = xp.where(steps == steps, steps, math.inf)
    clipped = xp.zeros(steps.shape, dtype=bool)
    if theirs.quantised and (steps > 1).any():
        clipped = (steps > 1) & _at_the_end_of_its_range(xp, stored, wanted, theirs.step.reshape(stored.shape))
        clipped &= clipped.mean() <= thresholds.CLIPPED_SHARE
    spread = _q90(xp, xp.where(clipped, 0.0, steps))
    if spread > thresholds.RELATED_STEPS:
        same_rows = not axes and theirs.is_table and ((steps <= 1).all(axis=(1, 2)) & (w != 0).any(axis=(1, 2))).any()
        if not same_rows:
            return None
        spread = thresholds.ROUNDING_Q90
    most = thresholds.OUTLIER_STEPS + thresholds.OUTLIER_GROWTH * max(spread - thresholds.ROUNDING_Q90, 0.0)
    if ours.unread is not None and axes:
        steps = _with_one_gain(xp, steps, ours.unread.reshape(w.shape), gain, lambda g: abs(stored - w * g) / step)
    outliers = (steps > most) & ~clipped
    restored = stored / gain
    # A gain of zero has lost the weights, and that is for the values to show.
    restored = xp.where(outliers | ~xp.isfinite(restored) | (abs(wanted).sum() == 0) | (gain == 0), w, restored)
    count, worst = int(outliers.sum().item()), int(xp.where(outliers, steps, 0.0).argmax().item())
    return Relation(ours, theirs, restored.reshape(shape), clipped.reshape(shape), count, worst, spread, axes)


def _with_one_gain(
    xp: ArrayModule, steps: Array, unread: Array, gain: Array, steps_for: Callable[[Array], Array]
) -> Array:
    """No value shows the gain of an unread line. If the other lines share one gain, it must have that too."""
    axis = int(unread[0].any() and not unread[0].all())
    read = ~unread.any(axis=(1 - axis, 2))
    if gain.shape[axis] == 1 or not read.any():
        return steps
    plain = steps_for(xp.median(gain.take(xp.flatnonzero(read), axis), axis=axis, keepdims=True))
    return xp.where(unread, plain, steps) if _q90(xp, plain[~unread]) <= 1 else steps


def _at_the_end_of_its_range(xp: ArrayModule, stored: Array, wanted: Array, step: Array) -> Array:
    """Where a weight has the last code on its way to the wanted value, among the weights that share its scale."""
    found, outward = xp.zeros(stored.shape, dtype=bool), xp.sign(wanted - stored)
    rows, columns, taps = stored.shape
    for order, (lines, length) in (((0, 1, 2), (rows, columns * taps)), ((1, 0, 2), (columns, rows * taps))):
        values, steps, signs = (x.transpose(order).reshape(lines, length) for x in (stored, step, outward))
        for size in (length, *(size for size in BLOCK_SIZES if size < length)):
            starts = range(0, length, size)
            if (abs(steps - steps[:, xp.arange(length) // size * size]) <= steps / 100).mean() > 0.99:
                ends = [_at_the_ends(xp, *(x[:, n : n + size] for x in (values, steps, signs))) for n in starts]
                found |= xp.concatenate(ends, axis=1).reshape(lines, -1, taps).transpose(order)
                break
    return found & (outward * stored >= 0)


def _at_the_ends(xp: ArrayModule, values: Array, steps: Array, signs: Array) -> Array:
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    return (abs(values - xp.where(signs > 0, high, low)) <= steps / 2) & (high - low > 1.5 * steps)


def _q90(xp: ArrayModule, steps: Array) -> float:
    some = xp.sort(_sample(steps))
    return float(some[(9 * some.size - 1) // 10].item())


def _fit(
    xp: ArrayModule, w: Array, v: Array, step: Array, axes: Axes, zero_point: bool, trust: Array
) -> tuple[Array, Array]:
    """The gain and shift with which `w` gives `v`. Outliers lose their say after the first round."""
    gain, shift = xp.ones((1, 1, 1)), xp.zeros((1, 1, 1))
    w, v = finite(xp, w), finite(xp, v)
    prior = trust
    for _ in range(ROUNDS * len(axes)):
        for axis in axes:
            over = tuple(other for other in range(3) if other != axis)
            x, shifts = w * gain, zero_point and axis == axes[-1]
            count = xp.maximum(trust.sum(over, keepdims=True), 1.0)
            mean_x, mean_v = ((trust * y).sum(over, keepdims=True) / count for y in (x, v)) if shifts else (0.0, shift)
            weighted = trust * (x - mean_x)
            slope = (weighted * (v - mean_v)).sum(over, keepdims=True) / (weighted * (x - mean_x)).sum(
                over, keepdims=True
            )
            slope = xp.where(xp.isfinite(slope), slope, 1.0)
            gain, shift = gain * slope, mean_v - slope * mean_x if shifts else shift
        steps = abs(v - w * gain - shift) / step
        if len(axes) == 1 and steps.max() <= 1:
            break
        trust = prior * (steps <= max(3 * _q90(xp, steps * prior), 1.0))
    return gain, shift


def substituting(replacements: dict[Key, Array]) -> Intercept:
    places = {key[:2] for key in replacements}

    def replaced(node: Node, place: int, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or (node, place) not in places:
            return tensor
        return Tensor(replacements.get(_key(node, place, tensor), tensor.data), tensor.dtype)

    return lambda node, inputs: [replaced(node, place, tensor) for place, tensor in enumerate(inputs)]
