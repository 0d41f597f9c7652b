"""FlexAttention: attention whose scores and weights each pass through a body of the model's."""

import math
from dataclasses import replace

import numpy as np
from onnx import helper

from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import Graph, Node, Port
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import NEWEST_OPSET, Flow, flow_op

DOMAIN = "ai.onnx.preview"


def _step(flow: Flow, name: str, *inputs: Tensor) -> Tensor:
    """A standard operator, run as a body so that its rounding counts like that of the model's own bodies."""
    ports = tuple(Port(f"x{index}", x.dtype, None) for index, x in enumerate(inputs))
    names = tuple(port.name for port in ports)
    graph = Graph((Node(name, name, names, ("y",), opset=NEWEST_OPSET),), ports, ("y",), {})
    *given, result = map(helper.make_empty_tensor_value_info, (*names, "y"))
    proto = helper.make_graph([helper.make_node(name, names, ["y"], name)], name, given, [result])
    body = Body(graph, (), (replace(ports[0], name="y"),), proto, {"": NEWEST_OPSET})
    return flow.run(body, inputs, "its definition")[0]


@flow_op("FlexAttention", domain=DOMAIN)
def flex_attention(
    flow: Flow,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> list[Tensor]:
    xp, group = flow.device.xp, q.data.shape[1] // k.data.shape[1]
    default = np.dtype(np.float64 if q.dtype == np.float64 else np.float32)
    working = helper.tensor_dtype_to_np_dtype(softmax_precision) if softmax_precision else default
    keys, values = (xp.repeat(x.data, group, axis=1) for x in (k, v))
    factor = Tensor(xp.asarray(1 / math.sqrt(q.data.shape[-1]) if scale is None else scale), q.dtype)
    products = _step(flow, "MatMul", q, Tensor(xp.swapaxes(keys, -1, -2), k.dtype))
    scores = replace(_step(flow, "Mul", products, factor), dtype=working)
    if score_mod is not None:
        (scores,) = flow.run(score_mod, [scores], "its score_mod")
    weights = _step(flow, "Softmax", scores)
    if prob_mod is not None:
        (weights,) = flow.run(prob_mod, [weights], "its prob_mod")
    return [replace(_step(flow, "MatMul", weights, Tensor(values, working)), dtype=q.dtype)]
