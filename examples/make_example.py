"""Writes tiny.onnx and tiny.npz: a small convolutional classifier with seeded weights, and two images for it."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
tiny (float[batch, 3, 16, 16] image) => (float[batch, 10] probabilities) {
    [conv] convolved = Conv <pads = [1, 1, 1, 1]> (image, filters, offsets)
    [relu] active = Relu (convolved)
    [pool] pooled = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (active)
    [flatten] features = Flatten (pooled)
    [dense] logits = Gemm (features, weights, biases)
    [softmax] probabilities = Softmax (logits)
}
"""
WEIGHTS = {"filters": (8, 3, 3, 3), "offsets": (8,), "weights": (128, 10), "biases": (10,)}

random = np.random.default_rng(0)
model = onnx.parser.parse_model(MODEL)
for name, shape in WEIGHTS.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.1, shape).astype("float32"), name))
onnx.save(model, Path(__file__).with_name("tiny.onnx"))
np.savez(Path(__file__).with_name("tiny.npz"), image=random.random((2, 3, 16, 16), "float32"))
