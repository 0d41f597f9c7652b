"""CNTK text format: on each line a sequence id, if any, and then one step of each stream, as `|name values`."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.formats.limits import require_tensor
from nodewise.engine.ir.graph import HostArray

MARK = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[0-9]*+\s*+\|")
INDEX = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True)
class Step:
    line: int
    sequence: int
    values: HostArray
    indices: list[int] | None  # Of a sparse step.


@dataclass
class Stream:
    """The file does not say how wide a sparse stream is, so it is filled in only once its input is known."""

    file: str
    name: str
    steps: list[Step] = field(default_factory=list)
    sequences: int = 0  # In the whole file.

    @property
    def width(self) -> int | None:
        """None for a sparse stream."""
        return len(self.steps[0].values) if self.steps[0].indices is None else None

    def suits(self, width: int) -> bool:
        return all(_fault(step, width) is None for step in self.steps)

    def lengths(self) -> HostArray:
        lengths = np.bincount([step.sequence for step in self.steps], minlength=self.sequences).astype(np.int64)
        if not lengths.all():
            problem = f'sequence {lengths.argmin() + 1} of {self.sequences} has no "{self.name}"'
            raise InputError("not_tensors", f"In {self.file}, {problem}.")
        return lengths

    def filled(self, width: int) -> HostArray:
        """As [sequence, time, width], zero-padded."""
        for step in self.steps:
            if fault := _fault(step, width):
                problem = f'"{self.name}" has {fault}, but its input takes {width} values'
                raise InputError("wrong_shape", f"On line {step.line} of {self.file}, {problem}.")
        shape = self.sequences, int(self.lengths().max()), width
        require_tensor(f'Filled in, "{self.name}" of {self.file}', shape, 8)
        array, times = np.zeros(shape), [0] * self.sequences
        for step in self.steps:
            array[step.sequence, times[step.sequence]][step.indices or slice(len(step.values))] = step.values
            times[step.sequence] += 1
        return array


def _fault(step: Step, width: int) -> str | None:
    if step.indices is None:
        return None if len(step.values) == width else f"{len(step.values)} values"
    return None if max(step.indices, default=-1) < width else f"the index {max(step.indices)}"


def read_streams(text: str, file_name: str) -> list[Stream]:
    streams: dict[str, Stream] = {}
    ids: dict[int, None] = {}
    numbered = None
    for number, line in enumerate(text.split("\n"), 1):
        try:
            given, parts = _split(line)
            if not parts:
                continue
            # As in CNTK: with no id on the first line, each line is a sequence. Else a line with none continues one.
            numbered = given is not None if numbered is None else numbered
            if (own := given if numbered else number) is not None:
                if own in ids and own != next(reversed(ids)):
                    raise ValueError(f"sequence {own} goes on after another has begun")
                ids[own] = None
            for name, words in parts.items():
                streams.setdefault(name, Stream(file_name, name)).steps.append(_step(words, number, len(ids) - 1))
        except ValueError as error:
            raise InputError(
                "not_tensors", f"Line {number} of {file_name} is not CNTK text format: {error}."
            ) from error
    for stream in streams.values():
        stream.sequences = len(ids)
    return list(streams.values())


def _split(line: str) -> tuple[int | None, dict[str, list[str]]]:
    head, *rest = line.split("|")
    if (head := head.strip()) and not (rest and INDEX.fullmatch(head)):
        raise ValueError(f"it begins with {head[:30]!r}, where a sequence id and a | belong")
    parts = {}
    for part in rest:
        if part.startswith("#"):  # A comment. A bar inside one is written |#, and so reads as another.
            continue
        if not part or part[0].isspace():
            raise ValueError("a | has no stream's name after it")
        name, *words = part.split()
        if name in parts:
            raise ValueError(f'it has "{name}" twice')
        parts[name] = words
    return int(head) if head else None, parts


def _step(words: list[str], line: int, sequence: int) -> Step:
    if words and ":" not in words[0]:
        return Step(line, sequence, np.array([read_number(word) for word in words]), None)
    pairs = [word.partition(":") for word in words]
    if odd := [index + colon + value for index, colon, value in pairs if not (colon and INDEX.fullmatch(index))]:
        raise ValueError(f"{odd[0][:30]!r} is not index:value")
    indices = [int(index) for index, _, _ in pairs]
    if len(set(indices)) < len(indices):
        raise ValueError("a sparse stream has one index twice")
    return Step(line, sequence, np.array([read_number(value) for _, _, value in pairs]), indices)


def read_number(word: str) -> float:
    try:
        number = float(word.replace("_", "?"))  # Python alone reads 1_0 as ten.
    except ValueError:
        raise ValueError(f"{word[:30]!r} is not a number") from None
    if math.isinf(number) and "inf" not in word.lower():
        raise ValueError(f"{word[:30]} is too large a number")
    return number
