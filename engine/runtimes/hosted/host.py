"""The far side: `python host.py DRIVER` opens and runs sessions on request. With `--about` it only describes itself.

It runs under the user's interpreter, so it needs only Python 3.8 and NumPy. Messages are JSON followed by the bytes of
their arrays. They are never pickles, which differ between versions of NumPy and can run code.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any, BinaryIO, NamedTuple

import numpy as np


class Packed(NamedTuple):
    """A tensor of a type that NumPy lacks. A driver takes and gives one as a plain tuple."""

    type: str  # As ONNX writes it: `bfloat16`.
    shape: list[int]
    data: Any  # Its bytes, as an array of uint8.


def send(stream: BinaryIO, message: object) -> None:
    arrays = []

    def encoded(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            if value.dtype.kind in "OUS":
                return {"text": [str(item) for item in value.reshape(-1)], "shape": value.shape}
            arrays.append(np.ascontiguousarray(value))
            return {"array": value.dtype.str, "shape": value.shape}
        if isinstance(value, dict):
            return {"map": [[key, encoded(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [encoded(item) for item in value]}
        return [encoded(item) for item in value] if isinstance(value, list) else value

    stream.write(json.dumps(encoded(message)).encode() + b"\n")
    for array in arrays:
        stream.write(array.reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: Any) -> Any:
    """Raises EOFError if the other side has gone."""

    def decoded(value: Any) -> Any:
        if not isinstance(value, dict):
            return [decoded(item) for item in value] if isinstance(value, list) else value
        if "map" in value:
            return {key: decoded(item) for key, item in value["map"]}
        if "tuple" in value:
            return tuple(decoded(value["tuple"]))
        if "text" in value:
            return np.array(value["text"], object).reshape(value["shape"])
        array = np.empty(value["shape"], value["array"])
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
        return array

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return decoded(json.loads(line))


def serve(driver: dict[str, Any], requests: BinaryIO, answers: BinaryIO) -> None:
    sessions: dict[int, Any] = {}

    def answer(closed: list[int], number: int, method: str, arguments: list[Any]) -> object:
        for old in closed:
            sessions.pop(old, None)
        if method == "open":
            sessions[number] = driver["Session"](*arguments)
            return sessions[number].describe()
        return getattr(sessions[number], method)(*arguments)

    while True:
        request = receive(requests)
        try:
            reply = {"result": answer(*request)}
        except Exception as error:
            reply = {"error": str(error).strip() or type(error).__name__, "kind": type(error).__name__}
        send(answers, reply)
        del request, reply


def main(path: str, *flags: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a runtime prints must not end up among the answers.
    driver = runpy.run_path(path)
    answers.write(json.dumps({"version": driver["VERSION"], "providers": driver["providers"]()}).encode() + b"\n")
    answers.flush()
    try:
        if "--about" not in flags:
            serve(driver, sys.stdin.buffer, answers)
    except (EOFError, BrokenPipeError):  # The check has ended.
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
