"""Timing whole processes."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

NODEWISE = [sys.executable, "-P", "-c", "from nodewise.service.cli import main; main()"]
PEER = [sys.executable, "-P", Path(__file__).with_name("peer.py")]
POLYGRAPHY = Path(sys.executable).with_name("polygraphy")
ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(ROOT / "src")}


@dataclass
class Run:
    times: list[float]
    gigabytes: float  # The peak resident memory of its largest process, mapped files included.

    @property
    def seconds(self):
        return statistics.median(self.times)

    def __str__(self):
        return f"{self.seconds:.1f} s ({min(self.times):.1f} to {max(self.times):.1f})"


def run(command, status=0, cwd=None):
    """A command that ends otherwise than it should has not done the work, so its time is of no use."""
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=cwd, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with process:
        printed = process.stdout.read()
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
    if process.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{printed.decode()[-2000:]}")
    return Run([time.perf_counter() - began], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def medians(repeats, *jobs):
    """The jobs take turns, so that a slow spell of the machine hits all alike."""
    rounds = [[job() for job in jobs] for _ in range(repeats)]
    return [Run([r.seconds for r in runs], max(r.gigabytes for r in runs)) for runs in zip(*rounds, strict=True)]


def check(*arguments, status=0, device="cpu"):
    return lambda: run([*NODEWISE, "check", *arguments, "--device", device], status)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))
