"""Writes the example that the upload page offers: a classifier with a crop that onnxruntime gets wrong."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

# `crop` keeps the image's height, and onnxruntime then ignores the region along that axis.
MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
classifier (float[1, 3, 32, 32] image) => (float[1, 10] probabilities)
<float[8] region = {0, 0, 0, 0.1, 1, 1, 0.97, 0.9}, int64[4] sizes = {1, 8, 32, 24}> {
    [stem] stemmed = Conv <pads = [1, 1, 1, 1]> (image, stem_filters)
    [stem_relu] features = Relu (stemmed)
    [branch] branched = Conv <pads = [1, 1, 1, 1]> (features, branch_filters)
    [join] joined = Add (features, branched)
    [join_relu] active = Relu (joined)
    [crop] cropped = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize"> (
        active, region, "", sizes
    )
    [mix] mixed = Conv (cropped, mix_filters)
    [mix_relu] deep = Relu (mixed)
    [mean] means = GlobalAveragePool (deep)
    [flatten] flat = Flatten (means)
    [dense] logits = Gemm (flat, weights)
    [softmax] probabilities = Softmax (logits)
}
"""
WEIGHTS = {
    "stem_filters": (8, 3, 3, 3),
    "branch_filters": (8, 8, 3, 3),
    "mix_filters": (16, 8, 1, 1),
    "weights": (16, 10),
}

random = np.random.default_rng(0)
model = onnx.parser.parse_model(MODEL)
for name, shape in WEIGHTS.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.2, shape).astype("float32"), name))
onnx.save(model, Path(__file__).parents[1] / "service/example/classifier.onnx")
