"""Runs the cases that need a GPU, past failures, and writes a line of JSON for each."""

import argparse
import json
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from tests.gpu import cases, pool


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--models", type=Path, help="a folder of healthy models: NAME.onnx and NAME.npz")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count()))
    parser.add_argument("--seconds", type=float, default=540)
    parser.add_argument("--results", type=Path, default=Path("build/gpu-test.jsonl"))
    given = parser.parse_args()
    parts = {"kernels": cases.kernels, "field": cases.field, "cntk": cases.cntk, "operators": cases.operators}
    if given.models:
        parts = {"models": partial(cases.models, folder=given.models)} | parts
    named = ((f"{part}/{name}", case) for part, each in parts.items() for name, case in each(given.device))
    chosen = {name: case for name, case in named if given.only in name}
    if not chosen:
        parser.error(f"no case's name holds {given.only}")
    run, failed = Counter(), Counter()
    given.results.parent.mkdir(parents=True, exist_ok=True)
    with given.results.open("w") as file:
        for result in pool.results(chosen, given.jobs, given.seconds, partial(cases.is_sound, given.device)):
            print(json.dumps(result), file=file, flush=True)
            run[part := result["case"].partition("/")[0]] += 1
            failed[part] += bool(result.get("failure"))
    for part, count in run.items():
        print(f"{part}: {count - failed[part]} of {count} are right")
    print(f"Each case is in {given.results}.")
    sys.exit(failed.total() > 0)


main()
