"""Pictures, gradients and their options reach a worker."""

import json

import numpy as np
import onnx
from PIL import Image

from tests.support.models import parse


def test_a_job_takes_a_picture_its_options_and_gradients(service, tmp_path):
    onnx.save(parse("(float[n, 3, 2, 2] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }"), tmp_path / "sum.onnx")
    Image.new("RGB", (5, 4), "teal").save(tmp_path / "teal.jpg")
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.25}')
    np.savez(tmp_path / "twice.npz", **{"x.grad": np.full((1, 3, 2, 2), 2.0)})
    inputs = tmp_path / "teal.jpg", tmp_path / "preprocessor_config.json"
    options = json.dumps({"image_scale": "1/128", "image_std": "1,2,3", "channel_order": "bgr"})
    job = service.submit(tmp_path / "sum.onnx", inputs, options=options, gradients=tmp_path / "twice.npz").json()
    report = service.get(job["report_url"]).json()
    assert (
        "BGR, channels first; divided by 128; minus the mean 0.25; over the deviation 1, 2, 3" in report["remarks"][0]
    )
    assert [(finding["kind"], finding["tensors"]) for finding in report["findings"]] == [("gradient", ["x.grad"])]
