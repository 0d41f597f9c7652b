"""Runs everything that needs a GPU, past failures, and writes a line of JSON for each case."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.gpu import cases, pool
from tests.gpu.speed import speed
from tests.support.models import SHARED

SPEED_SHARE = 1 / 3  # Of the time. Those cases run last, one by one, since they need the GPU to themselves.


def _resnet(folder):
    """It is made from a seed, with no download."""
    if not (model := folder / "resnet50_seeded.onnx").exists() and (SHARED / "models.py").exists():
        subprocess.run([sys.executable, SHARED / "models.py", folder, model.stem], check=False)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    parser.add_argument(
        "--models", type=Path, default=Path("build/models"), help="a folder of healthy models: NAME.onnx and NAME.npz"
    )
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count()))
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--results", type=Path, default=Path("build/gpu-test.jsonl"))
    given, began = parser.parse_args(), time.monotonic()
    resnet = _resnet(given.models.resolve())

    def results(parts, jobs, share):
        named = ((f"{part}/{name}", case) for part, each in parts.items() for name, case in each(given.device))
        chosen = {name: case for name, case in named if given.only in name}
        seconds = began + share * given.seconds - time.monotonic()
        yield from pool.results(chosen, jobs, seconds, partial(cases.is_sound, given.device))

    together = {"installation": cases.installation, "models": partial(cases.models, resnet=resnet)}
    together |= {
        part.__name__: part for part in (cases.kernels, cases.faults, cases.field, cases.cntk, cases.operators)
    }
    alone = {"speed": partial(speed, model=resnet)}
    run, failed = Counter(), Counter()
    given.results.parent.mkdir(parents=True, exist_ok=True)
    with given.results.open("w") as file:
        for result in itertools.chain(results(together, given.jobs, 1 - SPEED_SHARE), results(alone, 1, 1)):
            print(json.dumps(result), file=file, flush=True)
            run[part := result["case"].partition("/")[0]] += 1
            failed[part] += bool(result.get("failure"))
    if not run:
        parser.error(f"no case's name holds {given.only}")
    for part in (*together, *alone):
        print(f"{part}: {run[part] - failed[part]} of {run[part]} are right" if run[part] else f"{part}: not run")
    print(f"Each case is in {given.results}.")
    sys.exit(failed.total() > 0)


main()
