"""Starting a host. A worker uses this to learn what it can offer, so it imports nothing heavy."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from nodewise.engine.errors import InputError
from nodewise.engine.runtimes import drivers

HOST = Path(__file__).with_name("host.py")
START_SECONDS = 120


@dataclass(frozen=True)
class About:
    version: str
    providers: list[str]


def interpreter(python: str | None) -> list[str]:
    """A virtual environment's folder stands for its Python. Links are not followed: that would leave the folder."""
    if python is None:
        return [sys.executable]
    places = python, *(str(Path(python, inner)) for inner in ("bin/python", "Scripts/python.exe"))
    if (found := next(filter(None, map(shutil.which, map(os.path.expanduser, places))), None)) is None:
        raise InputError("no_runtime", f"{python} is no Python interpreter: there is no such program.")
    return [str(Path(found).absolute()), "-E"]  # Our own PYTHONPATH is for our own version of Python.


def host_command(runtime: str, python: str | None) -> list[str]:
    return [*interpreter(python), str(HOST), str(drivers()[runtime])]


def about_from(line: bytes, log: str, runtime: str, python: str | None) -> About:
    """`line` is the first that a host has written, and `log` its standard error."""
    try:
        return About(**json.loads(line))
    except (ValueError, TypeError):
        cause = (log.strip().splitlines() or ["it does not answer as Python does"])[-1].rstrip(".")
        remedy = f"Install {runtime} and NumPy for it." if python else f"Run `pip install {runtime}`."
        raise InputError("no_runtime", f"{python or 'Python'} cannot load {runtime}: {cause}. {remedy}") from None


def about(runtime: str, python: str | None) -> About:
    command = [*host_command(runtime, python), "--about"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=START_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return about_from(b"", str(error), runtime, python)
    return about_from(done.stdout, done.stderr.decode(errors="replace"), runtime, python)
