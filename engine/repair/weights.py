"""Making a node's constants again from the original's, in the narrow type that they have."""

import numpy as np
import onnx

from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.precision import is_float
from nodewise.engine.repair.editing import Builder, Operand, attributes_of, inputs_of
from nodewise.engine.repair.facts import Facts, require
from nodewise.engine.repair.restoring import Original, counterpart
from nodewise.engine.repair.widening import fits

BIAS_LIMIT = 2**30  # Half of int32, so that the products can still be added.


def constants_restored(original: Original, b: Builder, node: onnx.NodeProto) -> list[str]:
    """Converters clamp constants to far less than float16 can hold."""
    inputs: list[Operand] = [*node.input]
    for place, (ours, theirs) in enumerate(zip(node.input, counterpart(original, node).input, strict=True)):
        if ours in b.facts.stored and theirs in original.facts.stored:
            have, right = b.facts.constant(ours), original.facts.constant(theirs)
            require(have.shape == right.shape and (not is_float(have.dtype) or fits(right, have.dtype)))
            inputs[place] = ours if np.array_equal(have, right.astype(have.dtype)) else right.astype(have.dtype)
    require(not all(isinstance(given, str) for given in inputs))
    return b.again(node, inputs)


def _dequantiser(facts: Facts, name: str) -> onnx.NodeProto:
    node = facts.producers.get(name)
    require(node and node.op_type == "DequantizeLinear" and not attributes_of(node).get("block_size"))
    assert node
    return node


def _dequantised(b: Builder, old: onnx.NodeProto, codes: HostArray, scale: HostArray, zero: HostArray) -> str:
    scale_type, shape = b.facts.dtype(old.input[1]), b.facts.constant(old.input[1]).shape
    dtype = b.facts.dtype(old.input[0])
    return b.again(
        old, [codes.astype(dtype), scale.reshape(shape).astype(scale_type), zero.reshape(shape).astype(dtype)]
    )[0]


def requantised(original: Original, b: Builder, node: onnx.NodeProto) -> list[str]:
    """With scales at which neither the weights nor the int32 bias saturate."""
    require(node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose"))
    facts, (x, weights, bias), theirs = b.facts, inputs_of(node, 3), counterpart(original, node)
    old, right = _dequantiser(facts, weights), original.facts.constant(theirs.input[1]).astype(np.float64)
    codes, is_per_axis = facts.constant(old.input[0]), facts.constant(old.input[1]).size > 1
    require(codes.shape == right.shape and codes.dtype in (np.int8, np.uint8))
    others = tuple(
        n for n in range(right.ndim) if not is_per_axis or n != attributes_of(old).get("axis", 1) % right.ndim
    )
    # Weights that keep to 7 bits do so on purpose: x86 kernels would saturate.
    most = 64 if codes.dtype == np.int8 and np.abs(codes.astype(int)).max() <= 64 else 127
    scale = np.abs(right).max(others, keepdims=True) / most
    if is_coded := bias in facts.producers and facts.producers[bias].op_type == "DequantizeLinear":
        step = facts.constant(_dequantiser(facts, x).input[1]).astype(np.float64)
        addend = original.facts.constant(theirs.input[2]).astype(np.float64)
        require(step.size == 1 and facts.constant(facts.producers[bias].input[1]).size == scale.size)
        least = np.abs(addend) / (step.item() * BIAS_LIMIT)
        require(not is_per_axis or least.size == scale.size)
        scale = np.maximum(scale, least.reshape(scale.shape) if is_per_axis else least.max())
    scale, zero = np.where(scale > 0, scale, 1.0), np.full(scale.shape, 128 * (codes.dtype == np.uint8))
    weights = _dequantised(b, old, np.rint(right / scale) + zero, scale, zero)
    if is_coded:
        product = scale.reshape(-1) * step.item()
        bias = _dequantised(b, facts.producers[bias], np.rint(addend / product), product, np.zeros(product.shape))
    return b.again(node, [x, weights, bias][: len(node.input)])
