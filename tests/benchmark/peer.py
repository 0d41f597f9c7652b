"""Polygraphy's side of the benchmark, each step as a process of its own.

compare MODEL INPUTS [PROVIDER]: two runners, every tensor an output, logging off.
judge TENSORS: the test that `polygraphy debug reduce` makes of each part. It is quicker than `polygraphy run`, which
would read all the right tensors from JSON each time.
"""

import sys

import numpy as np


def compare(model, inputs, provider="cpu"):
    from polygraphy import constants
    from polygraphy.backend.onnx import bytes_from_onnx, modify_outputs, onnx_from_path
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    if provider != "cpu":
        import onnxruntime

        onnxruntime.preload_dlls()
    exposed = bytes_from_onnx(modify_outputs(onnx_from_path(model), outputs=constants.MARK_ALL))
    runners = [OnnxrtRunner(SessionFromOnnx(exposed, [each]), f"{n}") for n, each in enumerate((provider, "cpu"))]
    Comparator.compare_accuracy(Comparator.run(runners, data_loader=[dict(np.load(inputs))]))


def judge(tensors):
    import onnxruntime

    right = np.load(tensors)
    session = onnxruntime.InferenceSession("polygraphy_debug.onnx", providers=["CPUExecutionProvider"])
    results = session.run(None, {port.name: right[port.name] for port in session.get_inputs()})
    for port, got in zip(session.get_outputs(), results, strict=True):
        want = right[port.name]
        if got.shape != want.shape or not np.allclose(got, want, 1e-3, 1e-3 * np.abs(want).max()):
            sys.exit(1)


if __name__ == "__main__":
    {"compare": compare, "judge": judge}[sys.argv[1]](*sys.argv[2:])
