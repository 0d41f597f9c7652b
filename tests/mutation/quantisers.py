"""What good quantisers do, in NumPy: clipping, moving scales, compensating error and correcting biases."""

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import to_array
from onnxruntime.capi._pybind_state import quantize_matmul_4bits

from tests.mutation import editing, truth
from tests.mutation.editing import constants, only_reader, overwrite, readers, store
from tests.support.tampering import bodies


def layers(model, within):
    """Each MatMul by a stored matrix, with its body and that matrix."""
    stored = constants(model)
    nodes = [(body, node) for body in within for node in body.node if node.op_type == "MatMul"]
    found = [(body, node, stored[node.input[1]]) for body, node in nodes if node.input[1] in stored]
    return [(body, node, weight) for body, node, weight in found if len(weight.dims) == 2]


def layer_inputs(model, calibration):
    """What the main graph's layers read, as one row for each position of each sample."""
    names = list(dict.fromkeys(node.input[0] for _, node, _ in layers(model, [model.graph])))
    exposed, declared = editing.copy_of(model), editing.output_names(model.graph)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    runs = truth.run(exposed, calibration)
    return {name: np.concatenate([run[name].reshape(-1, run[name].shape[-1]) for run in runs]) for name in names}


def clip_weights(model, calibration, *, percentile):
    """Only in the main graph, since a layer that stays in floating point has no reason to be clipped."""
    for _, _, tensor in layers(model, [model.graph]):
        weight = to_array(tensor)
        limit = np.percentile(np.abs(weight), percentile)
        overwrite(tensor, weight.clip(-limit, limit))
    return model


def move_scales(model, calibration, *, alpha):
    """SmoothQuant and AWQ: divide an input's large channels, and multiply the rows of the weights that read them."""
    stored, made_by = constants(model), editing.producers(model.graph)
    for name, rows in layer_inputs(model, calibration).items():
        sharing = [(node, tensor) for _, node, tensor in layers(model, [model.graph]) if node.input[0] == name]
        if any(len(readers(model, node.input[1])) > 1 for node, _ in sharing):
            continue
        largest = np.max([np.abs(to_array(tensor)).max(1) for _, tensor in sharing], 0)
        scales = (np.abs(rows).max(0).clip(1e-2) ** alpha / largest.clip(1e-2) ** (1 - alpha)).astype("float32")
        for _, tensor in sharing:
            overwrite(tensor, to_array(tensor) * scales[:, None])
        before = made_by.get(name)
        uses = sum(name in editing.reads(node) for node in model.graph.node) + (
            name in editing.output_names(model.graph)
        )
        if before and before.op_type == "LayerNormalization" and uses == len(sharing):
            before.input[1:] = [
                store(model.graph, f"{before.name}_smooth{place}", to_array(stored[parameter]) / scales)
                for place, parameter in enumerate(before.input[1:])
            ]
            continue
        smooth = f"{name}_smooth"
        factors = store(model.graph, f"{smooth}_factors", 1 / scales)
        model.graph.node.append(helper.make_node("Mul", [name, factors], [smooth], f"{smooth}_mul"))
        for node, _ in sharing:
            node.input[0] = smooth
    return model


def rounded(weight, bits, block, symmetric, shrink, rows=None):
    """Unsigned levels, with a scale and a zero point for each block of each column.

    Given the layer's inputs, each row's error is spread over the rows that are still to come, as in GPTQ.
    """
    weight, top = weight.astype("float64"), 2**bits - 1
    spread = np.eye(len(weight))
    if rows is not None:
        hessian = rows.T.astype("float64") @ rows
        spread = np.linalg.cholesky(np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * spread)).T
    levels, scales, zeros = np.zeros(weight.shape, "uint8"), [], []
    for k in range(len(weight)):
        if k % block == 0:
            low, high = (shrink * end(weight[k : k + block], 0, initial=0) for end in (np.min, np.max))
            span = np.maximum(high, -low) / (top // 2) if symmetric else (high - low) / top
            scales.append(span.clip(1e-8).astype("float32"))
            zeros.append(np.full(low.shape, top // 2 + 1) if symmetric else np.rint(-low / scales[-1]))
        levels[k] = (np.rint(weight[k] / scales[-1]) + zeros[-1]).clip(0, top)
        error = weight[k] - (levels[k] - zeros[-1]) * scales[-1]
        weight[k + 1 :] -= np.outer(spread[k, k + 1 :], error / spread[k, k])
    return levels, np.array(scales), np.array(zeros, "uint8")


def packed(levels, multiple):
    """Each column as a row of bytes, low nibble first."""
    columns = np.pad(levels.T, ((0, 0), (0, -len(levels) % multiple)))
    return columns[:, ::2] | columns[:, 1::2] << 4


def rounded_by_onnxruntime(weight, block, symmetric):
    """The kernel of MatMulNBitsQuantizer, whose Python side needs a package that nodewise does not."""
    depth, width = weight.shape
    blocks = -(-depth // block)
    data, zeros = np.zeros((width, blocks * block // 2), "uint8"), np.zeros((width, (blocks + 1) // 2), "uint8")
    scales = np.zeros((width, blocks), "float32")
    quantize_matmul_4bits(
        data, np.pad(weight, ((0, -depth % block), (0, 0))), scales, zeros, block, width, depth, symmetric
    )
    levels, zeros = (np.stack([part & 15, part >> 4], -1).reshape(width, -1).T for part in (data, zeros))
    return levels[:depth], scales.T, np.full_like(zeros[:blocks], 8) if symmetric else zeros[:blocks]


def correct_bias(model, node, mean_error):
    after, stored = only_reader(model.graph, node.output[0]), constants(model)
    for place, name in enumerate(after.input if after and after.op_type == "Add" else ()):
        if name in stored:
            corrected = (to_array(stored[name]) + mean_error).astype("float32")
            after.input[place] = store(model.graph, f"{node.output[0]}_corrected", corrected)


def weights_only(model, calibration, *, bits, block, symmetric, method, shrink, bias_correction, accuracy_level):
    """MatMulNBits for 4 bits, and DequantizeLinear before the MatMul for 8. A block of None is the whole column."""
    # Behind a branch a layer meets two kinds of data, and a correction for their mean is right for neither.
    bias_correction &= not any(node.op_type == "If" for node in editing.all_nodes(model))
    inputs = layer_inputs(model, calibration) if method == "gptq" or bias_correction else {}
    for body, node, tensor in layers(model, bodies(model)):
        weight, rows = to_array(tensor), inputs.get(node.input[0]) if body is model.graph else None
        (depth, width), size = weight.shape, block or len(weight)
        if method == "onnxruntime":
            levels, scales, zeros = rounded_by_onnxruntime(weight, size, symmetric)
        else:
            levels, scales, zeros = rounded(weight, bits, size, symmetric, shrink, rows if method == "gptq" else None)
        if bias_correction and rows is not None:
            blocks = np.arange(depth) // size
            correct_bias(model, node, rows.mean(0) @ (weight - (levels.astype(int) - zeros[blocks]) * scales[blocks]))
        stem = node.output[0]
        if bits == 4:
            parts = {"levels": packed(levels, size).reshape(width, len(scales), -1), "scales": scales.T}
            parts |= {} if symmetric else {"zeros": packed(zeros, 2)}
            node.input[1:] = [store(body, f"{stem}_{part}", array) for part, array in parts.items()]
            node.op_type, node.domain = "MatMulNBits", "com.microsoft"
            settings = {"K": depth, "N": width, "bits": 4, "block_size": size, "accuracy_level": accuracy_level}
            node.attribute.extend(helper.make_attribute(name, value) for name, value in settings.items())
            editing.import_domain(model, "com.microsoft")
        else:
            signed, zero = ((part.astype(int) - 128).astype("int8") for part in (levels, zeros[0]))
            parts = {"levels": signed, "scales": scales[0], "zeros": zero}
            names = [store(body, f"{stem}_{part}", array) for part, array in parts.items()]
            node.input[1] = f"{stem}_weight"
            body.node.append(helper.make_node("DequantizeLinear", names, [node.input[1]], f"{stem}_dequantise", axis=1))
    return model
