"""The ai.onnx.ml operators: what scikit-learn and the boosting libraries export. All of them run on the host."""

from functools import partial

from nodewise.engine.ops.registry import op

ml_op = partial(op, domain="ai.onnx.ml", host=True)
