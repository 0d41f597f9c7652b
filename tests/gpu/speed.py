"""The benchmark's figures for a GPU, held to their targets. A rehearsal only measures, and less."""

import tempfile
from functools import partial
from pathlib import Path

from tests.benchmark import on_gpu
from tests.benchmark.models import batch_of
from tests.benchmark.timing import PEER, check, medians, run
from tests.gpu.cases import device_of

MILLISECONDS = {"H200": 150, "H100": 200}  # At batch 32.
SHARE_OF_A_COPY, TIMES_POLYGRAPHY = 0.8, 10


def _observation(device, model):
    with tempfile.TemporaryDirectory() as folder:
        inputs = batch_of(model.with_suffix(".npz"), 32 if device == "cuda" else 1, Path(folder, "inputs.npz"))
        taken = 1000 * on_gpu.observation_seconds(device_of(device), model, inputs, 9 if device == "cuda" else 1)
    target = next((most for name, most in MILLISECONDS.items() if name in device_of(device).description), None)
    return {"milliseconds": round(taken), "failure": target and taken > target and f"The target is {target} ms."}


def _bandwidth(device):
    kernel, copy = on_gpu.bandwidths(device_of(device).xp, 1 << (27 if device == "cuda" else 18))
    is_slow = device == "cuda" and kernel < SHARE_OF_A_COPY * copy
    failure = is_slow and f"The target is {SHARE_OF_A_COPY:.0%} of a copy's."
    return {"bytes_per_second": round(kernel), "share_of_a_copy": round(kernel / copy, 2), "failure": failure}


def _whole_process(device, model):
    with tempfile.TemporaryDirectory() as folder:
        inputs = batch_of(model.with_suffix(".npz"), 4 if device == "cuda" else 1, Path(folder, "inputs.npz"))
        peer = partial(run, [*PEER, "compare", model, inputs, device])
        ours, theirs = medians(1, check(model, inputs, device=device), peer)
    is_slow = device == "cuda" and theirs.seconds < TIMES_POLYGRAPHY * ours.seconds
    failure = is_slow and f"The target is {TIMES_POLYGRAPHY} times Polygraphy's speed."
    return {"nodewise": round(ours.seconds, 1), "polygraphy": round(theirs.seconds, 1), "failure": failure}


def speed(device, model):
    yield "a warm check", partial(_observation, device, model)
    yield "the comparison kernel", partial(_bandwidth, device)
    yield "the whole process", partial(_whole_process, device, model)
