"""Traces as another runtime would dump them, with faults of our choosing."""

import copy
import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nodewise.engine.formats.onnx_saving import exposing
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from tests.support.models import ROOT

NODE_PACKAGES = ROOT / "build/node"  # `make test` installs onnxruntime-web there.


def _followed_by(proto, tensor, op, *more, **attributes):
    """Pass a tensor through one more node, under its own name."""
    place, node = next((place, node) for place, node in enumerate(proto.graph.node) if tensor in node.output)
    node.output[list(node.output).index(tensor)] = before = f"{tensor} (before node {len(proto.graph.node)})"
    proto.graph.node.insert(place + 1, helper.make_node(op, [before, *more], [tensor], **attributes))


def plant(proto, nodes, error=0.01):
    """Make the results of the named nodes too large by that share."""
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(1 + error), "planted"))
    for tensor in [node.output[0] for node in proto.graph.node if node.name in nodes]:
        _followed_by(proto, tensor, "Mul", "planted")


def dumped(proto, feeds, wrong=(), error=0.01, rounded_to=None):
    """Every tensor. With a type to be `rounded_to`, that is done to each weight, and to each result as it is made."""
    names, proto = [name for node in proto.graph.node for name in node.output if name], copy.deepcopy(proto)
    floats = [name for name, value in dumped(proto, feeds).items() if value.dtype == np.float32] if rounded_to else []
    for weight in proto.graph.initializer if rounded_to else ():
        if weight.data_type == onnx.TensorProto.FLOAT:
            narrow = numpy_helper.to_array(weight).astype(helper.tensor_dtype_to_np_dtype(rounded_to))
            weight.CopyFrom(numpy_helper.from_array(narrow.astype(np.float32), weight.name))
    plant(proto, wrong, error)
    for name in floats:
        _followed_by(proto, name, "Cast", to=rounded_to)
        _followed_by(proto, name, "Cast", to=onnx.TensorProto.FLOAT)
    del proto.graph.value_info[:]
    return OnnxRuntime().open_as_written(exposing(proto, names)).run(feeds)


def thinned(tensors, outputs, seed):
    """With three in four of the inner tensors missing, at random."""
    inner = [name for name in tensors if name not in outputs]
    kept = np.random.default_rng(seed).permutation(inner)[: len(inner) // 4].tolist()
    return {name: tensors[name] for name in (*kept, *outputs)}


def from_the_web(exposed: Path, inputs: Path, trace: Path):
    """Run the documented script in Node."""
    command = ["node", ROOT / "examples/trace_web.mjs", exposed, inputs, trace]
    subprocess.run(command, cwd=NODE_PACKAGES, check=True)
    return trace
