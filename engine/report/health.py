"""What a test of the installation has shown."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Result:
    name: str
    # `limited` leaves verdicts sound: some models then get none, or a check is made on the CPU.
    status: Literal["ok", "limited", "failed"]
    detail: str = ""  # What was seen. Unless it is `ok`, also how to mend that.


@dataclass(frozen=True)
class Distrust:
    """No verdict can be given on a model that has one of these operators."""

    operators: frozenset[str]
    reason: str
