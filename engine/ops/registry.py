"""The table of operators, and what an operator is given and gives back.

Types. `Call.types` and `Result.dtype` are the model's types; arrays hold them in types that both array modules have.
Floats of every width arrive as float64, or with `widen=False` in their own type (float32 for bfloat16 and the floats
of 8 bits or fewer). The 4- and 2-bit integers arrive as int8 or uint8, one element each. engine/ops/narrow.py rounds
to these types (`round_to`, `wrap_to`) and gives their limits.

Strings are NumPy arrays of dtype `object` that hold `str`, and stay on the host. A node with a string input runs there
by itself, so operators that only move or compare values need nothing more. Any other operator that has no GPU form
says `host=True`.

Sequences, maps and empty optionals are `Container`s (engine/ir/values.py): read `.items` and `.keys`, and make one with
`sequence_of`, `map_of` or `NOTHING`. An optional that holds a value is that value. A container's `Result.dtype` is
the type of its elements, and its bound is a scalar or has the shape of `elements(container)`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import CNTK_DOMAIN, DType, Node
from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, Tensor

Bound = Callable[[Precision], Array]
Saturation = Literal["nowhere", "at zero", "at both ends"]  # Where values beyond a quantiser's range are cut off.
Function = TypeVar("Function", bound=Callable[..., Any])

# The newest opset whose changes have been read. A later one may give a known operator another meaning.
NEWEST_OPSET = 29


@dataclass(frozen=True)
class Latitude:
    """Elements for which the specification prescribes no one answer.

    If `where` holds anywhere, the node is `ambiguous`. With neither `other` nor `accept`, any value passes there.
    """

    where: Array
    reason: str
    other: Array | None = None  # The one other answer that is allowed there.
    # The choice is only a matter of rounding, as on a quantiser's boundary, so the node stays `ok`.
    quiet: bool = False
    # For answers that are allowed only as a whole, such as an order. It is given all of onnxruntime's outputs of the
    # node (None for one that is left out), and returns the allowed value of *this* output that is nearest to them.
    # That takes the place of `Result.value`, under the same bound. The outputs' shapes are right; their values may
    # be anything, indices out of range included.
    accept: Callable[[Sequence[Array | None]], Array] | None = None


@dataclass(frozen=True)
class WhereNotFinite:
    """Marks a result's `latitude` as one that need not be asked for while the result is finite.

    For a result with no bound, it must hold nowhere but at NaN.
    """

    latitude: Callable[[], Latitude | Sequence[Latitude]]

    def __call__(self) -> Latitude | Sequence[Latitude]:
        return self.latitude()


@dataclass(frozen=True)
class Result:
    """One output of an operator. A bare array stands for a result that must be met exactly."""

    value: Array
    # How far, per element, an honest kernel may be from `value`. Lazy, since most runs never ask.
    bound: Bound | None = None
    # The result's type in the model. By default a float has the type of the first float input.
    dtype: DType | None = None
    latitude: Callable[[], Latitude | Sequence[Latitude]] | None = None  # Several are applied in turn.
    # Set by random operators: `value` is one draw, and any other lies within these limits. Where more is known of
    # the possible draws, a `latitude` says so, and is checked instead of the limits.
    support: tuple[float, float] | None = None
    # Set by quantised operators: the result had nothing been rounded to a step. Codes are then floats.
    unrounded: Callable[[Saturation], Array] | None = None

    def latitudes(self) -> list[Latitude]:
        """Those that hold for some element."""
        with np.errstate(all="ignore"):
            found = self.latitude() if self.latitude else []
        return [latitude for latitude in ([found] if isinstance(found, Latitude) else found) if latitude.where.any()]


def tensor_of(result: Result) -> Tensor:
    assert result.dtype is not None
    return Tensor(result.value, result.dtype)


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
    host: bool = False
    routes: bool = False  # See flow_op.

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self._parameters if p.kind is p.KEYWORD_ONLY)

    @cached_property
    def takes_any_attribute(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in self._parameters)

    @property
    def _parameters(self) -> Iterable[inspect.Parameter]:
        return inspect.signature(self.function).parameters.values()


OPERATORS: dict[tuple[str, str], list[Operator]] = defaultdict(list)


def op(
    name: str, *, since: int = 1, domain: str = "", widen: bool = True, host: bool = False
) -> Callable[[Function], Function]:
    """Register an operator from opset `since` until a later registration.

    Inputs are positional and attributes are keywords. Floats arrive as float64, unless the operator only moves
    or compares values and says `widen=False`. With `host=True` it is given NumPy and host arrays on every device,
    and its results, bounds and latitudes are moved to the device for it.
    """

    def register(function: Function) -> Function:
        if domain != CNTK_DOMAIN and function.__kwdefaults__:  # An ONNX attribute is a float32, and so is its default.
            defaults = function.__kwdefaults__.items()
            function.__kwdefaults__ = {key: float(np.float32(v)) if type(v) is float else v for key, v in defaults}
        OPERATORS[domain, name].append(Operator(function, since, widen, host))
        return function

    return register


def flow_op(name: str, *, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register an operator that runs bodies. It is given a `Flow` and `Tensor`s, and gives `Tensor`s back."""

    def register(function: Function) -> Function:
        op(name, since=since, domain=domain)(function)
        OPERATORS[domain, name][-1] = replace(OPERATORS[domain, name][-1], routes=True)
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


# Runs a body on its inputs. The text says where in the node that is, as in "iteration 3".
RunBody = Callable[[Body, Sequence[Tensor | None], str], list[Tensor]]


@dataclass(frozen=True)
class Flow:
    """What a control-flow operator is given. Either the engine or onnxruntime runs the bodies for it."""

    device: Device
    run: RunBody
