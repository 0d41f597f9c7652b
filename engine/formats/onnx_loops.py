"""Holding a runtime's Loops to the engine's limit on iterations. A runtime has none of its own."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.ir.bodies import MOST_COUNTED_ITERATIONS, MOST_ITERATIONS

GUARD = "nodewise_loop_limit"  # In the name of the node that fails.
LOOP = onnx.NodeProto(op_type="Loop").SerializeToString()


def with_loop_limits(model: bytes) -> bytes:
    """The model with nodes in each Loop's body that fail at the limit. No other node reads what they give."""
    if LOOP not in model:
        return model
    proto, count = onnx.ModelProto.FromString(model), 0
    for holder, formal in [(proto.graph, set[str]()), *((f, set(f.input)) for f in proto.functions)]:
        for node in [n for n in nested_nodes(holder.node) if n.op_type == "Loop" and n.domain in ("", "ai.onnx")]:
            for body in (attribute.g for attribute in node.attribute if attribute.g.input):
                trips, count = node.input[0] if node.input else "", count + 1
                # The body cannot read a name that it has itself, or one that a function's caller may leave out.
                hidden = trips in {*formal, *(value.name for value in (*body.input, *body.initializer))}
                limit = MOST_COUNTED_ITERATIONS if hidden else MOST_ITERATIONS
                body.node.extend(_guard(f"{GUARD}_{count}", body.input[0].name, limit, "" if hidden else trips))
    return bytes(proto.SerializeToString()) if count else model


def _guard(prefix: str, iteration: str, limit: int, trips: str) -> list[onnx.NodeProto]:
    """A Reshape of one element to more, which every provider refuses. Not every one checks an index."""
    nodes: list[onnx.NodeProto] = []

    def added(op: str, *inputs: str, **attributes: onnx.TensorProto) -> str:
        name = f"{prefix}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(value: int) -> str:
        return added("Constant", value=numpy_helper.from_array(np.array([value], np.int64)))

    one, excess = constant(1), added("Div", iteration, constant(limit))
    if trips:
        excess = added("Mul", excess, added("Div", trips, constant(MOST_COUNTED_ITERATIONS + 1)))
    added("Reshape", one, added("Reshape", added("Add", excess, one), one))
    return nodes
