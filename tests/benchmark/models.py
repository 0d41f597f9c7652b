"""The models and inputs that the benchmark makes for itself."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.support.tampering import change_weight, nth, scrambled, set_attribute


def _saved(path, nodes, weights, shape, **options):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("x", nodes[-1].output[0])]
    graph = helper.make_graph(nodes, path.stem, *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **options)
    np.savez(path.with_suffix(".npz"), x=np.random.default_rng(0).standard_normal(shape, np.float32))
    return path


def _node(nodes, op, *operands, **attributes):
    nodes.append(helper.make_node(op, operands, [f"t{len(nodes)}"], f"n{len(nodes)}", **attributes))
    return nodes[-1].output[0]


def batch_of(inputs, size, path):
    """Noise in the shape of the one image in `inputs`."""
    ((name, image),) = np.load(inputs).items()
    np.savez(path, **{name: np.random.default_rng(0).standard_normal((size, *image.shape[1:]), np.float32)})
    return path


def heavy(path, gigabytes=4, width=4096):
    """Dense layers whose weights lie in a file beside the model."""
    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    with path.with_suffix(".data").open("wb") as file:
        while file.tell() < gigabytes * 10**9:
            values = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
            weight = TensorProto(name=f"w{len(nodes)}", data_type=TensorProto.FLOAT, dims=values.shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", f"{path.stem}.data"), ("offset", file.tell()), ("length", values.nbytes)):
                weight.external_data.add(key=key, value=str(value))
            file.write(values.data)
            weights += [weight, numpy_helper.from_array(values[0], f"b{len(nodes)}")]
            x = _node(nodes, "Tanh", _node(nodes, "Add", _node(nodes, "MatMul", x, weight.name), weights[-1].name))
    return _saved(path, nodes, weights, [8, width])


def deep(path, blocks, width=64):
    """Residual blocks of 13 nodes that the optimiser fuses. Their tensors are alike in shape and in size."""
    random, nodes, x = np.random.default_rng(0), [], "x"
    weights = [numpy_helper.from_array(np.float32(value), name) for name, value in (("two", 2), ("epsilon", 1e-5))]

    def weight(*shape, around=0.0):
        values = around + random.standard_normal(shape) / width**0.5
        weights.append(numpy_helper.from_array(np.float32(values), f"w{len(weights)}"))
        return weights[-1].name

    for _ in range(blocks):
        y = _node(nodes, "Add", _node(nodes, "MatMul", x, weight(width, width)), weight(width))
        y = _node(nodes, "Add", _node(nodes, "Relu", y), x)
        centred = _node(nodes, "Sub", y, _node(nodes, "ReduceMean", y, axes=[-1]))
        variance = _node(nodes, "ReduceMean", _node(nodes, "Pow", centred, "two"), axes=[-1])
        y = _node(nodes, "Div", centred, _node(nodes, "Sqrt", _node(nodes, "Add", variance, "epsilon")))
        x = _node(nodes, "Add", _node(nodes, "Mul", y, weight(width, around=1.0)), weight(width))
    return _saved(path, nodes, weights, [32, width])


def scrambled_and_optimised(source, path):
    """A derived model in which no inner tensor keeps its name, so that all are matched by structure or value."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    onnx.save(scrambled(onnx.load(path))[0], path)
    return path


def _pool_that_onnxruntime_gets_wrong(proto):
    pool = nth(proto, "MaxPool", 0)
    pool.attribute.remove(next(attribute for attribute in pool.attribute if attribute.name == "pads"))
    set_attribute(pool, "auto_pad", "SAME_UPPER")
    return set_attribute(pool, "dilations", [2, 2])


def _pattern_that_the_optimiser_mistakes(proto):
    """mean - x, which it fuses as x - mean."""
    difference = nth(proto, "Sub", 7)
    difference.input[:] = difference.input[::-1]
    return difference.name


def _weight_that_the_export_spoilt(proto):
    return change_weight(proto, nth(proto, "Conv", 30), 1, lambda weight: weight[:, ::-1])


# By the kind of finding: the model to start from, and a change that gives the name of the node to blame.
FAULTS = {
    "kernel": ("resnet50", _pool_that_onnxruntime_gets_wrong),
    "optimizer": ("minilm", _pattern_that_the_optimiser_mistakes),
    "conversion": ("resnet50", _weight_that_the_export_spoilt),
}


def faulty(kind, models, path):
    """The model that it was made from, and the node to blame."""
    name, change = FAULTS[kind]
    node = change(proto := onnx.load(source := models / f"{name}.onnx"))
    onnx.save(proto, path)
    return source, node
