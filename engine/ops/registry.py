"""The table of operators, and what an operator is given and gives back."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from engine.device import Array
from engine.errors import Unsupported
from engine.graph import CNTK_DOMAIN, DType, Node
from engine.precision import Precision

Bound = Callable[[Precision], Array]
Function = TypeVar("Function", bound=Callable[..., Any])

# The newest opset whose changes have been read. A later one may give a known operator another meaning.
NEWEST_OPSET = 29


@dataclass(frozen=True)
class Latitude:
    """Elements for which the specification prescribes no one answer."""

    where: Array
    reason: str
    other: Array | None = None  # The one other answer that is allowed there. Without it, any is.


@dataclass(frozen=True)
class Result:
    """One output of an operator. A bare array stands for a result that must be met exactly."""

    value: Array
    # How far, per element, an honest kernel may be from `value`. Lazy, since most runs never ask.
    bound: Bound | None = None
    # The result's type in the model. By default a float has the type of the first float input.
    dtype: DType | None = None
    latitude: Callable[[], Latitude] | None = None
    # Set by random operators: `value` is one draw, and any other lies within these limits.
    support: tuple[float, float] | None = None


@dataclass(frozen=True)
class Call:
    """Given to an operator that has a keyword parameter named `call`."""

    node: Node
    types: tuple[DType | None, ...]
    # An ideal run leaves out even the roundings that the model asks for, so that their cost can be seen.
    ideal: bool


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    widen: bool
    keywords: frozenset[str]
    takes_any_attribute: bool


OPERATORS: dict[tuple[str, str], list[Operator]] = defaultdict(list)


def op(name: str, *, since: int = 1, domain: str = "", widen: bool = True) -> Callable[[Function], Function]:
    """Register an operator from opset `since` until a later registration.

    Inputs are positional and attributes are keywords. Floats arrive as float64, unless the operator only moves
    or compares values and says `widen=False`.
    """

    def register(function: Function) -> Function:
        if domain != CNTK_DOMAIN and function.__kwdefaults__:  # An ONNX attribute is a float32, and so is its default.
            defaults = function.__kwdefaults__.items()
            function.__kwdefaults__ = {key: float(np.float32(v)) if type(v) is float else v for key, v in defaults}
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
        OPERATORS[domain, name].append(Operator(function, since, widen, keywords, open_ended))
        return function

    return register


def find_operator(node: Node) -> Operator:
    title = f"{node.domain}.{node.op}" if node.domain else node.op
    versions = OPERATORS.get((node.domain, node.op))
    if not versions:
        raise Unsupported(f"The engine has no {title} operator.")
    older = [version for version in versions if version.since <= node.opset <= NEWEST_OPSET]
    if not older:
        raise Unsupported(f"The engine has no {title} at opset {node.opset}.")
    operator = max(older, key=lambda version: version.since)
    unknown = sorted(set(node.attributes) - (operator.keywords - {"call"}))
    if unknown and not operator.takes_any_attribute:
        raise Unsupported(f"The engine's {title} has no attribute {unknown[0]}.")
    return operator
