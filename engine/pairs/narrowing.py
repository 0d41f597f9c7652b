"""The rounding that a derived region may add to the original's on purpose."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from nodewise.engine.arrays.device import on_host
from nodewise.engine.interpret.perturb import sample_stride
from nodewise.engine.ir.graph import DType, Node
from nodewise.engine.ir.precision import is_float, precision_of
from nodewise.engine.ir.values import Array, Tensor, holds_numbers
from nodewise.engine.ops.traits import bodies_of, is_product, nodes_inside, operator_of
from nodewise.engine.pairs import thresholds
from nodewise.engine.pairs.pair import Pair
from nodewise.engine.pairs.region import Region
from nodewise.engine.pairs.replay import EXACT, Loss

FLOAT32 = np.dtype(np.float32)
HALVES = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16))


def loss_of(pair: Pair, ours: Region, theirs: Region, want: Tensor) -> Loss:
    # The optimiser may hold a tensor in a wider float than the model says, and round it later.
    types = {tensor.dtype for tensor in ours.inputs() if tensor.dtype.itemsize < tensor.data.dtype.itemsize}
    if pair.is_export:
        # The original may start from a rounded copy of what the derived region reads.
        types |= {tensor.data.dtype for tensor in ours.inputs()}
        types |= {*_types_used(pair, theirs), *(_rounded_to(theirs, ()) - _rounded_to(ours, HALVES))}
    widest = precision_of(want.dtype if is_float(want.dtype) else FLOAT32)
    floats = (precision_of(dtype) for dtype in types if is_float(dtype) and dtype.itemsize > 1)
    narrow = max(floats, key=lambda precision: precision.unit, default=widest)
    # Converters to float16 raise tiny weights to about twice its smallest number, to keep them from vanishing.
    loss = Loss(narrow.unit, 2 * narrow.floor) if narrow.unit > widest.unit else EXACT
    unit = pair.product_unit if any(_may_round_operands(pair, node) for node in theirs.nodes) else 0.0
    step = 0.0 if pair.is_export else _merged_step(ours, theirs)
    return replace(loss, unit=max(loss.unit, unit), floor=max(loss.floor, step))


def _may_round_operands(pair: Pair, node: Node) -> bool:
    """TF32 is not for float64, nor for a node that stayed on the CPU. A body's nodes are placed apart from it."""
    trace = pair.derived.trace
    if not (pair.product_unit and is_product(node)):
        return False
    is_double = any(getattr(trace.arrays.get(name), "dtype", None) == np.float64 for name in node.writes)
    return bool(bodies_of(node)) or not (is_double or trace.ran_on(node, "CPU"))


def _types_used(pair: Pair, region: Region) -> Iterator[DType]:
    for node in region.nodes:
        names = (name for name in (*node.reads, *node.writes) if pair.derived.shape(name) is not None)
        yield from (pair.derived.trace.arrays[name].dtype for name in names)
        casts = (inner for inner in nodes_inside(node) if operator_of(inner) == "Cast")
        yield from (tensor_dtype_to_np_dtype(cast.attributes["to"]) for cast in casts)


def _rounded_to(region: Region, if_too_few: Iterable[DType]) -> set[DType]:
    """The narrow floats that hold all its weights exactly. Constant folding leaves such weights in float32."""
    made = {name for node in region.nodes for name in node.writes}
    names = {name for node in region.nodes for name in node.reads if name not in region.varying and name not in made}
    weights = [t.data for t in map(region.leaf, names) if t and holds_numbers(t.data) and is_float(t.dtype)]
    values = np.concatenate([np.zeros(0), *map(_some, weights)])
    if np.count_nonzero(values != np.rint(values)) < thresholds.FEW_VALUES:
        return set(if_too_few)
    with np.errstate(all="ignore"):
        return {dtype for dtype in HALVES if (values.astype(dtype).astype(np.float64) == values).all()}


def _some(weights: Array) -> Array:
    return on_host(weights.reshape(-1)[:: sample_stride(weights.size)])


def _quantisers(region: Region) -> list[Node]:
    return [node for node in region.nodes if operator_of(node) == "QuantizeLinear"]


def _scales(region: Region, *nodes: Node) -> set[float]:
    scales = (region.leaf(node.inputs[1]) for node in nodes)
    return {scale.data.item() for scale in scales if scale and scale.data.size == 1}


def _merged_step(ours: Region, theirs: Region) -> float:
    """onnxruntime makes one quantiser of two in a row, on a grid of its own. Each of the three errs by half a step.

    The steps are the finer one's: if a much coarser rounding disappears, the model computes something else.
    """
    if len(_quantisers(theirs)) >= len(_quantisers(ours)):
        return 0.0
    unpacked = {node.outputs[0]: node for node in ours.nodes if operator_of(node) == "DequantizeLinear"}
    for node in ours.nodes:
        if (
            operator_of(node) in ("Cast", "Identity") and node.inputs[0] in unpacked
        ):  # The optimiser removes these first.
            unpacked[node.outputs[0]] = unpacked[node.inputs[0]]
    pairs = (_scales(ours, first, node) for node in _quantisers(ours) if (first := unpacked.get(node.inputs[0])))
    return max((1.5 * min(scales) for scales in pairs if len(scales) == 2), default=0.0)


def on_another_grid(ours: Region, theirs: Region) -> bool:
    """Whether the two end in codes of different scales. Those may be alike, and stand for other numbers."""
    scales = [_scales(region, *set(region.nodes[-1:]).intersection(_quantisers(region))) for region in (ours, theirs)]
    return all(scales) and scales[0] != scales[1]
