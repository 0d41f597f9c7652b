"""What must hold of a user's ONNX model before anything computes with it. What only values show is the operators' part.

onnx's own checker is not used: it refuses models that run, such as one with nodes out of order or an untyped output.
"""

import re
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nodewise.engine.errors import Unsupported
from nodewise.engine.formats.limits import MAX_RANK, require_count
from nodewise.engine.formats.onnx_file import invalid_model, read_port
from nodewise.engine.ir.bodies import Body, FunctionNode
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.forms import form_of, is_of_type

ELEMENT_TYPES = frozenset(helper.get_all_tensor_dtypes())
# The attributes that name an element type. In all but `to`, 0 leaves the choice to the operator.
NAMING_A_TYPE = {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision", "precision"}
NAMING_AXES = {"axis", "axes", "perm"}
EQUATION = re.compile(r"[A-Za-z.,>\- ]*")  # On another character, onnxruntime may never finish loading an Einsum.


def validate(proto: onnx.ModelProto, graph: Graph, file_name: str) -> None:
    try:
        for value in proto.graph.input:
            _require_feedable(value)
        for port in (*graph.inputs, *map(read_port, proto.graph.output)):
            require_count(f'The tensor "{port.name}" of {file_name}', len(port.shape or ()), MAX_RANK, "axes")
        _require_valid(graph, set())
    except ValueError as error:
        raise invalid_model(file_name, error) from error


def _require_feedable(value: onnx.ValueInfoProto) -> None:
    held = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    held = held.sequence_type.elem_type if held.HasField("sequence_type") else held
    if held.WhichOneof("value") not in ("tensor_type", None):
        raise Unsupported(f'The input "{value.name}" is no tensor or sequence of tensors, so nodewise cannot feed it.')
    if held.tensor_type.elem_type not in ELEMENT_TYPES:
        raise ValueError(f'the input "{value.name}" has no known element type')


def _require_valid(graph: Graph, seen: set[Body]) -> None:
    for name, count in Counter(port.name for port in graph.inputs).items():
        if count > 1 and name:
            raise ValueError(f'it has {count} inputs called "{name}"')
    for node in graph.nodes:
        if fault := _fault_of(node):
            raise ValueError(f'node "{node.name}" ({node.op}) {fault}')
        for body in (*node.attributes.values(), node.body if isinstance(node, FunctionNode) else None):
            if isinstance(body, Body) and body not in seen:
                seen.add(body)
                _require_valid(body.graph, seen)


def _fault_of(node: Node) -> str | None:
    if (form := form_of(node.domain, node.op, node.opset)) is None:
        return None
    inputs = node.inputs[: len(node.inputs) - len(node.captures)]
    for side, names, required in (("input", inputs, form.inputs), ("output", node.outputs, form.outputs)):
        for place, formal in required.items():
            if place >= len(names) or not names[place]:
                return f"lacks its {side} {formal}"
    if form.variadic is not None and "" in inputs[form.variadic :]:
        return f"leaves its input {inputs.index('', form.variadic) + 1} empty"
    if lacking := form.required - node.attributes.keys():
        return f"lacks its attribute {min(lacking)}"
    faults = (
        _attribute_fault(node.op, name, value, form.attributes.get(name)) for name, value in node.attributes.items()
    )
    return next(filter(None, faults), None)


def _attribute_fault(op: str, name: str, value: Any, kind: str | None) -> str | None:
    if value is None:
        return f"gives its attribute {name} no type"
    if kind and not is_of_type(value, kind):
        shown = "a graph" if isinstance(value, Body) else f"{value!r:.40}"
        return f"has {name} = {shown}, where that attribute must be of type {kind}"
    if kind == "INT" and name in NAMING_A_TYPE and value not in ELEMENT_TYPES and (value or name == "to"):
        return f"has {name} = {value}, which is no element type"
    if (
        kind in ("INT", "INTS")
        and name in NAMING_AXES
        and max(map(abs, np.ravel(value).tolist()), default=0) > MAX_RANK
    ):
        return f"has {name} = {value!r:.40}, and no tensor has such an axis"
    if (op, name) == ("Einsum", "equation") and not EQUATION.fullmatch(value):
        return f"has the equation {value!r:.40}, whose indices must be letters from A to Z"
    return None
