"""Rewrites that keep what a model computes. Each takes a model that it may change, and gives the result."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import helper
from onnx.numpy_helper import to_array

from tests.mutation import editing, truth
from tests.mutation.editing import attributes, constants, only_reader, pick, store
from tests.support.tampering import bodies


def optimised(model, level):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimised.onnx"
        truth.open_session(model, level, save_to=path)
        return onnx.load(path)


def optimise_basic(model, rng):
    return optimised(model, truth.Level.ORT_ENABLE_BASIC)


def optimise_extended(model, rng):
    """The level above this one saves layouts that belong to one processor."""
    return optimised(model, truth.Level.ORT_ENABLE_EXTENDED)


def fold(model, rng):
    """Transposes of weights, and BatchNormalization into the Conv before it."""
    stored = constants(model)
    for body in bodies(model)[::-1]:
        for node in list(body.node):
            after = only_reader(body, node.output[0])
            if node.op_type == "Transpose" and node.input[0] in stored:
                body.node.remove(node)
                store(body, node.output[0], to_array(stored[node.input[0]]).transpose(attributes(node)["perm"]))
            elif node.op_type == "Conv" and after and after.op_type == "BatchNormalization":
                if not all(name in stored for name in (*node.input[1:], *after.input[1:])):
                    continue
                weight, *bias = (to_array(stored[name]) for name in node.input[1:])
                gain, shift, mean, variance = (to_array(stored[name]) for name in after.input[1:])
                factor = gain / np.sqrt(variance + attributes(after)["epsilon"])
                node.input[1:] = [
                    store(body, f"{node.name}_weight", weight * factor[:, None, None, None]),
                    store(body, f"{node.name}_bias", (sum(bias) - mean) * factor + shift),
                ]
                node.output[0] = after.output[0]
                body.node.remove(after)
    return model


def fuse_gemm(model, rng):
    graph, stored = onnx.shape_inference.infer_shapes(model).graph, constants(model)
    matrices = {value.name for value in (*graph.input, *graph.value_info) if len(value.type.tensor_type.shape.dim) == 2}
    for node in list(model.graph.node):
        if node.op_type == "MatMul" and node.input[0] in matrices and node.input[1] in stored:
            after = only_reader(model.graph, node.output[0])
            if after and after.op_type == "Add" and after.input[1] in stored:
                node.op_type, node.output[0] = "Gemm", after.output[0]
                node.input.append(after.input[1])
                model.graph.node.remove(after)
    return model


def inline(model, rng):
    return onnx.inliner.inline_local_functions(model)


def outline(model, rng):
    nodes = list(model.graph.node)
    start = rng.integers(len(nodes))
    end = start + rng.integers(1, 7)
    needed = {*editing.free_names(nodes[end:]), *editing.output_names(model.graph)}
    outputs = [name for node in nodes[start:end] for name in node.output if name in needed]
    if outputs:
        editing.import_domain(model, editing.LOCAL_DOMAIN)
        name = f"Outlined_{len(model.functions)}"
        function, call = editing.as_function(name, nodes[start:end], outputs, model.opset_import)
        model.functions.append(function)
        editing.set_nodes(model.graph, [*nodes[:start], call, *nodes[end:]])
    return model


def reassociate(model, rng):
    """(a + b) + c becomes a + (b + c), and likewise for products. Lone sums and products are commuted."""
    for body in bodies(model):
        for node in body.node:
            if node.op_type not in ("Add", "Mul") or rng.random() < 0.3:
                continue
            after = only_reader(body, node.output[0])
            if after and after.op_type == node.op_type and after.input[0] == node.output[0] != after.input[1]:
                (a, b), c = node.input, after.input[1]
                node.input[:], after.input[:] = [b, c], [a, node.output[0]]
            else:
                node.input.reverse()
        del body.value_info[:]
    return model


def insert_identity(model, rng):
    for _ in range(3):
        body = pick(rng, bodies(model))
        if nodes := [node for node in body.node if node.input and node.input[0]]:
            node, name = pick(rng, nodes), f"same_{rng.integers(10**9)}"
            body.node.append(helper.make_node("Identity", [node.input[0]], [name], name))
            node.input[0] = name
    return model


BEFORE_CONVERSION = (inline, fold, fuse_gemm, reassociate, insert_identity, outline, optimise_basic)
AFTER_CONVERSION = (insert_identity, outline, optimise_basic, optimise_extended)
