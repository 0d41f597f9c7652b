"""Polygraphy's side of the benchmark. Each step is a process of its own: python peer.py STEP ARGUMENTS..."""

import sys

import numpy as np


def compare(model, inputs, provider="cpu"):
    """Its quickest form: two runners in one process, every tensor an output, and logging off."""
    import onnxruntime
    from polygraphy import constants
    from polygraphy.backend.onnx import bytes_from_onnx, modify_outputs, onnx_from_path
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    if provider != "cpu":
        onnxruntime.preload_dlls()
    exposed = bytes_from_onnx(modify_outputs(onnx_from_path(model), outputs=constants.MARK_ALL))
    runners = [OnnxrtRunner(SessionFromOnnx(exposed, [each]), f"{n}") for n, each in enumerate((provider, "cpu"))]
    Comparator.compare_accuracy(Comparator.run(runners, data_loader=[dict(np.load(inputs))]))


def prepare(inputs, tensors):
    """The files that `polygraphy debug reduce` and its checks read, from the right value of every tensor."""
    from polygraphy.comparator import RunResults
    from polygraphy.json import save_json

    given, right = dict(np.load(inputs)), dict(np.load(tensors))
    np.savez("right.npz", **given, **right)
    save_json([given], "given.json")
    save_json([given | right], "inputs.json")
    results = RunResults()
    results.add([right], runner_name="right")
    results.save("outputs.json")


def judge():
    """A check for each part that `debug reduce` cuts out. Unlike `polygraphy run`, it reads only what it needs."""
    import onnxruntime

    right = np.load("right.npz")
    session = onnxruntime.InferenceSession("polygraphy_debug.onnx", providers=["CPUExecutionProvider"])
    results = session.run(None, {port.name: right[port.name] for port in session.get_inputs()})
    for port, got in zip(session.get_outputs(), results, strict=True):
        if got.shape != right[port.name].shape or not np.allclose(got, right[port.name], 1e-3, 1e-3):
            sys.exit(1)


if __name__ == "__main__":
    {"compare": compare, "prepare": prepare, "judge": judge}[sys.argv[1]](*sys.argv[2:])
