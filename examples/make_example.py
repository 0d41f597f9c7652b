"""Writes tiny.onnx, a small convolutional classifier with seeded weights, and two images for it in tiny.npz.

tiny_export.onnx is what a faulty exporter might make of it. docs/pairs.md follows the check of the two.
"""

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
EXPORT = """
<ir_version: 8, opset_import: ["" : 18]>
export (float[batch, 3, 16, 16] image) => (float[batch, 10] probabilities) {
    [Conv_0] t0 = Conv <pads = [1, 1, 1, 1]> (image, filters, offsets)
    [Relu_1] t1 = Relu (t0)
    [Pool_2] t2 = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (t1)
    [Flatten_3] t3 = Flatten (t2)
    [MatMul_4] t4 = MatMul (t3, weights)
    [Add_5] t5 = Add (t4, biases)
    [Softmax_6] probabilities = Softmax (t5)
}
"""
WEIGHTS = {"filters": (8, 3, 3, 3), "offsets": (8,), "weights": (128, 10), "biases": (10,)}

random = np.random.default_rng(0)
model = onnx.parser.parse_model(MODEL)
for name, shape in WEIGHTS.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.1, shape).astype("float32"), name))
onnx.save(model, Path(__file__).with_name("tiny.onnx"))
export = onnx.parser.parse_model(EXPORT)
export.graph.initializer.extend(model.graph.initializer)
onnx.save(export, Path(__file__).with_name("tiny_export.onnx"))
np.savez(Path(__file__).with_name("tiny.npz"), image=random.random((2, 3, 16, 16), "float32"))
