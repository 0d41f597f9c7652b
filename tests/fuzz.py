"""Damaged ONNX models get a report, or an error that names a cause: `python -m tests.fuzz [COUNT [FIRST_SEED]]`.

Each is one of onnx's conformance cases or of a few samples, with a few fields or bytes changed.
"""

import faulthandler
import random
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from nodewise.engine.errors import explained
from tests.mutation.isolation import Died, isolated
from tests.support.conformance import cases
from tests.support.damage import SAMPLES, damaged, run_alone
from tests.support.models import report_on

SECONDS, MEMORY_BYTES = 60, 6 << 30
WAYS = {
    "check": lambda model, healthy, files: report_on(model, *files).verdict,
    "export": lambda model, healthy, files: report_on(model, *files, against=healthy).verdict,
    "original": lambda model, healthy, files: report_on(healthy, *files, against=model).verdict,
    "run": lambda model, healthy, files: run_alone(model, files) and "ran",
}


def outcome(way, data, healthy, inputs):
    """The verdict or the error's code, and the traceback if it is a fault of ours."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "damaged.onnx")).write_bytes(data)
        onnx.save(healthy, other := Path(folder, "healthy.onnx"))
        np.savez(given := Path(folder, "inputs.npz"), *inputs)
        try:
            return WAYS[way](model, other, [given][: len(inputs)]), None
        except Exception as error:
            code = explained(error).code
            return code, "".join(traceback.format_exception(error, limit=-4)) if code == "internal" else None
        finally:
            faulthandler.cancel_dump_traceback_later()


def main(count=5000, first=0):
    small = [case for case in cases().values() if len(case.model.graph.node) < 8]
    outcomes = Counter()
    for seed in range(first, first + count):
        draw = random.Random(seed)
        case = draw.choice(small)
        model, inputs = (case.model, case.data_sets[0][0]) if draw.random() < 0.7 else (draw.choice(SAMPLES), [])
        plain = all(isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf" for array in inputs)
        data, inputs = damaged(model, draw), inputs if plain and draw.random() < 0.7 else []
        try:
            found, trace = isolated(outcome, way := draw.choice(list(WAYS)), data, model, inputs)
        except Died:  # The command reports a crash of onnxruntime's. A hang has printed its traceback.
            found, trace = "died", "The process died.\n"
        outcomes[found] += 1
        if trace:
            print(f"Seed {seed}, {model.graph.name}, {way}:\n{trace}", flush=True)
    print(dict(outcomes))
    return bool(outcomes["internal"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
