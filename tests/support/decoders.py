"""Small decoders with seeded weights, in the forms that exporters give them."""

import numpy as np
import onnx
from onnx import helper

from tests.support.models import noise, parse

WORDS, WIDTH = 40, 16
POSITIONS = {
    "given": "positions = Identity (position_ids)",
    "counted": "positions = Unsqueeze (queries, zero)",
}
BODY = """
    new = Shape <start = 1> (input_ids)  old = Shape <start = 1, end = 2> (past_key)  all = Add (old, new)
    first = Squeeze (old)  last = Squeeze (all)
    queries = Range (first, last, one)  keys = Range (nought, last, one)
    {positions}
    steps = Cast <to = 1> (positions)  column = Unsqueeze (steps, two)  angle = Mul (column, frequencies)
    cos = Cos (angle)  sin = Sin (angle)
    x = Gather (words, input_ids)
    q = MatMul (x, wq)  k = MatMul (x, wk)  v = MatMul (x, wv)
    q_turned = MatMul (q, turn)  q_cos = Mul (q, cos)  q_sin = Mul (q_turned, sin)  rotated_q = Add (q_cos, q_sin)
    k_turned = MatMul (k, turn)  k_cos = Mul (k, cos)  k_sin = Mul (k_turned, sin)  rotated_k = Add (k_cos, k_sin)
    all_k = Concat <axis = 1> (past_key, rotated_k)  all_v = Concat <axis = 1> (past_value, v)
    present_key = Identity (all_k)  present_value = Identity (all_v)
    across = Transpose <perm = [0, 2, 1]> (all_k)  scores = MatMul (rotated_q, across)
    rows = Unsqueeze (queries, axis1)  causal = LessOrEqual (keys, rows)
    real = Cast <to = 9> (attention_mask)  real_keys = Unsqueeze (real, axis1)  seen = And (causal, real_keys)
    masked = Where (seen, scores, deep)  weights = Softmax (masked)  mixed = MatMul (weights, all_v)
    residual = Add (x, mixed)  logits = MatMul (residual, head)
"""


def decoder(positions="given", *changes):
    """One layer of rotary attention. Each change replaces a piece of its text."""
    body = BODY.format(positions=POSITIONS[positions])
    for old, new in changes:
        assert old in body
        body = body.replace(old, new)
    told = ", int64[batch, length] position_ids" * (positions == "given")
    past, present = (
        ", ".join(f"float[batch, {size}, {WIDTH}] {name}_{part}" for part in ("key", "value"))
        for name, size in (("past", "past"), ("present", "total"))
    )
    half = np.eye(WIDTH // 2, dtype="float32")
    integers = {"nought": 0, "one": 1, "zero": [0], "axis1": [1], "two": [2]}
    return parse(
        f"""(int64[batch, length] input_ids, int64[batch, total] attention_mask{told}, {past})
            => (float[batch, length, {WORDS}] logits, {present}) {{ {body} }}""",
        words=noise(WORDS, WIDTH),
        head=noise(WIDTH, WORDS, seed=4),
        turn=np.block([[0 * half, half], [-half, 0 * half]]),
        frequencies=np.tile(0.5 ** np.arange(WIDTH // 2, dtype="float32"), 2),
        deep=np.float32(-1e4),
        most=np.float32(0.9),
        **{name: noise(WIDTH, WIDTH, seed=seed) / 5 for seed, name in enumerate(("wq", "wk", "wv"), 1)},
        **{name: np.array(value) for name, value in integers.items()},
    )


def merged(first, later):
    """As optimum joins a model for the prefill and one for the steps."""
    outputs, branches = list(first.graph.output), {}
    for key, model in (("else_branch", first), ("then_branch", later)):
        graph = onnx.compose.add_prefix(
            model,
            "inner/",
            rename_edges=False,
            rename_initializers=False,
            rename_inputs=False,
            rename_value_infos=False,
        ).graph
        branches[key] = helper.make_graph(graph.node, key, [], graph.output)
    choice = helper.make_node("If", ["use_cache_branch"], [value.name for value in outputs], "choice", **branches)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], "merged", [*first.graph.input, flag], outputs, first.graph.initializer)
    return helper.make_model(graph, ir_version=9, opset_imports=first.opset_import)


def grouped(capacity="past", layers=1, width=WIDTH, words=WORDS, inner=None, weight=noise):
    """As onnxruntime-genai builds it, with the size of a head left open."""
    heads, size = max(width // 128, 1), min(width, 128)
    cache = f"float[batch, {heads}, {capacity}, {'kv_cache_dim' if capacity == 'past' else size}]"
    parts = [f"{layer}_{part}" for layer in range(layers) for part in ("key", "value")]
    body, weights = "", {"words": weight(words, width), "head": weight(width, words, seed=1)}
    for n in range(layers):
        body += f"""
            normed{n} = SimplifiedLayerNormalization (x{n}, gain)  qkv{n} = MatMul (normed{n}, w{n})
            mixed{n}, present_{n}_key, present_{n}_value = com.microsoft.GroupQueryAttention
                <num_heads = {heads}, kv_num_heads = {heads}, do_rotary = 1>
                (qkv{n}, "", "", past_{n}_key, past_{n}_value, last, total, cos, sin)
            up{n} = MatMul (mixed{n}, u{n})  active{n} = Tanh (up{n})  down{n} = MatMul (active{n}, d{n})
            x{n + 1} = Add (x{n}, down{n})"""
        shapes = {"w": (width, 3 * width), "u": (width, inner or width), "d": (inner or width, width)}
        for seed, (name, shape) in enumerate(shapes.items(), 3 * n + 2):
            weights[f"{name}{n}"] = weight(*shape, seed=seed) / np.float32(shape[0] ** 0.5)
    angles = np.outer(np.arange(64), 0.7 ** np.arange(size // 2)).astype("float32")
    presents = ", ".join(f"float[?, ?, ?, ?] present_{part}" for part in parts)
    return parse(
        f"""(int64[batch, length] input_ids, int64[batch, total] attention_mask,
             {", ".join(f"{cache} past_{part}" for part in parts)})
            => (float[batch, length, {words}] logits, {presents}) {{
            counts = ReduceSum <keepdims = 0> (attention_mask, axis1)  ends = Sub (counts, one)
            last = Cast <to = 6> (ends)
            sizes = Shape (attention_mask)  size = Gather (sizes, one)  total = Cast <to = 6> (size)
            x0 = Gather (words, input_ids)  {body}  logits = MatMul (x{layers}, head)
        }}""",
        **weights,
        gain=np.ones(width, "float32"),
        cos=np.cos(angles),
        sin=np.sin(angles),
        one=np.array(1),
        axis1=np.array([1]),
    )
