"""What a node must have for its operator to be applied to it at all: its inputs, and attributes of the right types."""

import inspect
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from onnx import TypeProto, defs

from nodewise.engine.ir.bodies import Body
from nodewise.engine.ops.registry import NEWEST_OPSET, OPERATORS, Operator

# As the graph holds each type of attribute. An integer will do for a float.
HELD_AS: dict[str, tuple[type, ...]] = {
    "INT": (int,),
    "FLOAT": (float, int),
    "STRING": (str, bytes),
    "TENSOR": (np.ndarray,),
    "SPARSE_TENSOR": (np.ndarray,),
    "GRAPH": (Body,),
    "TYPE_PROTO": (TypeProto,),
}
ANNOTATED: dict[object, str] = {
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    Sequence[int]: "INTS",
    Sequence[float]: "FLOATS",
    Sequence[bytes]: "STRINGS",
}


@dataclass(frozen=True)
class Form:
    inputs: Mapping[int, str]  # The required ones, by their places.
    outputs: Mapping[int, str]
    variadic: int | None  # From this place on, no input can be left out.
    attributes: Mapping[str, str]  # Their types, in the words of AttributeProto.
    required: frozenset[str]  # Of the attributes. One for which the engine has a default is left to the runtime.


def is_of_type(value: object, kind: str) -> bool:
    if kind.endswith("S"):
        return isinstance(value, list) and (not value or is_of_type(value[0], kind[:-1]))
    return isinstance(value, HELD_AS[kind])


@cache
def form_of(domain: str, op: str, opset: int) -> Form | None:
    """By ONNX's schema. For an operator that has none, such as onnxruntime's own, by the engine's signature."""
    if not 0 < opset <= NEWEST_OPSET:
        return None
    older = (version for version in OPERATORS.get((domain, op), ()) if version.since <= opset)
    operator = max(older, key=lambda version: version.since, default=None)
    signed = _by_signature(operator) if operator else None
    if not defs.has(op, opset, domain):
        return signed
    schema: Any = defs.get_schema(op, opset, domain)
    options = defs.OpSchema.FormalParameterOption
    return Form(
        {n: p.name for n, p in enumerate(schema.inputs) if p.option != options.Optional and n < schema.min_input},
        {n: p.name for n, p in enumerate(schema.outputs) if p.option == options.Single},
        next((n for n, p in enumerate(schema.inputs) if p.option == options.Variadic), None),
        {**(signed.attributes if signed else {}), **{name: a.type.name for name, a in schema.attributes.items()}},
        frozenset(name for name, a in schema.attributes.items() if a.required and signed and name in signed.required),
    )


def _by_signature(operator: Operator) -> Form:
    _, *parameters = inspect.signature(operator.function).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "call"]
    return Form(
        {n: p.name for n, p in enumerate(positional) if p.default is p.empty and not _may_be_none(p.annotation)},
        {},
        None,
        {p.name: kind for p in keywords if (kind := ANNOTATED.get(_without_none(p.annotation)))},
        frozenset(p.name for p in keywords if p.default is p.empty),
    )


def _may_be_none(annotation: Any) -> bool:
    return type(None) in typing.get_args(annotation)


def _without_none(annotation: Any) -> Any:
    choices = typing.get_args(annotation)
    return choices[0] if _may_be_none(annotation) and len(choices) == 2 else annotation
