"""Writing v2 primitives in the place of v1 nodes. Every shape here is in the file's order: the fastest axis first."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nodewise.engine.cntk.v1.network import Network, StoredNode
from nodewise.engine.cntk.v1.stream import MAX_RANK, Damage
from nodewise.engine.cntk.v2.dictionary import BATCH_AXIS, DATA_TYPES, Axis, StoredTensor
from nodewise.engine.cntk.v2.reader import OPERATORS
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import HostArray, Shape

STATIC, BATCH, SEQUENCE = 0, 1, 2  # How many dynamic axes a value has.
FREE = -1  # The size of a sequence axis that was made static.
MAX_ELEMENTS = 2**31
INPUT_KIND, CONSTANT_KIND, PLACEHOLDER_KIND = 0, 3, 4
DYNAMIC_INDEX = 2**31 - 1
DEFAULT_AXIS, NO_SEQUENCE_AXIS = "defaultDynamicAxis", "__noSequenceAxis"
PYTHON_UID, PYTHON_NAME = "__v2libuid__", "__v2libname__"
TYPE_CODES = {dtype: code for code, dtype in DATA_TYPES.items()}


@dataclass(frozen=True)
class Value:
    uid: str
    dims: Shape
    dynamic: int
    values: HostArray | None = None  # A constant's, flat.

    @property
    def size(self) -> int:
        if FREE in self.dims:
            raise Unsupported("one of its sizes is the length of a sequence")
        return math.prod(self.dims)


Rule = Callable[..., Value]  # Takes the builder, the node's inputs, and its fields by keyword.
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def padded(dims: Shape, rank: int) -> Shape:
    return (*dims, *[1] * (rank - len(dims)))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    sizes = [set(column) - {1} for column in zip(*(padded(dims, rank) for dims in shapes), strict=True)]
    if any(len(column) > 1 for column in sizes):
        raise Damage(f"the shapes {' and '.join(str(list(dims)) for dims in shapes)} do not go together")
    return tuple(max(column, default=1) for column in sizes)


def dynamic_axes(name: str) -> list[Axis]:
    """The v2 axes that a v1 axis name stands for."""
    sequence = DEFAULT_AXIS if not name or name.startswith("*") else name
    names = (BATCH_AXIS,) if name.startswith(NO_SEQUENCE_AXIS) else (sequence, BATCH_AXIS)
    return [Axis(DYNAMIC_INDEX, name) for name in names]


class Builder:
    """Gathers a v2 model's records. Of the functions written for one node, the last bears the node's name."""

    node: StoredNode

    def __init__(self, network: Network) -> None:
        self.network = network
        self.declined: dict[str, str] = {}  # The nodes that cannot be computed, with the reason.
        self._functions: list[dict[str, Any]] = []
        self._variables: dict[str, dict[str, Any]] = {}
        self._views: dict[tuple[str, Shape], Value] = {}  # Parameters in another shape than they declare.
        self._remarks: dict[str, list[str]] = {}
        self._uses: Counter[str] = Counter()

    def write(self, node: StoredNode, function: Rule, inputs: Sequence[Value]) -> Value:
        self.node, start = node, len(self._functions)
        try:
            result = function(self, *inputs, **node.fields)
        except (Damage, Unsupported):
            del self._functions[start:]
            raise
        if result.uid != node.name:
            if len(self._functions) == start or self._functions[-1]["uid"] != result.uid:
                self.apply("NoOp", [result], result.dims)
            self._functions[-1] |= {"uid": node.name, "outputs": [node.name], "name": _label(node.name)}
        return replace(result, uid=node.name)

    def decline(self, node: StoredNode, reason: str) -> None:
        """Hold the node's place with a function that nothing can run, so that the other outputs stay usable."""
        self.declined[node.name] = reason
        self._functions.append(_function(node.name, "CustomProxyOp", node.inputs, {}) | {"name": _label(node.name)})

    def remark(self, sentence: str) -> None:
        """Say something of this node. `{}` stands for all the nodes of which the same is said."""
        self._remarks.setdefault(sentence, []).append(_label(self.node.name) or self.node.name)

    def apply(
        self, op: str, inputs: Sequence[Value], dims: Shape, dynamic: int | None = None, **attributes: Any
    ) -> Value:
        uid = self._fresh(f"{self.node.name}/{op}")
        self._functions.append(_function(uid, op, [x.uid for x in inputs], attributes))
        return Value(uid, _sound(dims), max(x.dynamic for x in inputs) if dynamic is None else dynamic)

    def elementwise(self, op: str, *inputs: Value) -> Value:
        return self.apply(op, inputs, broadcast([x.dims for x in inputs]))

    def total(self, x: Value, axes: Sequence[int]) -> Value:
        """The sum along these axes, which stay with a size of 1."""
        dims = tuple(1 if axis in axes else size for axis, size in enumerate(x.dims))
        attributes = {"axisVec": [Axis(axis) for axis in axes], "reductionKeepDimensions": True}
        return self.apply("ReduceElements", [x], dims, None, reductionOpName="Sum", **attributes)

    def view(self, x: Value, dims: Shape) -> Value:
        """The same values in another shape."""
        if x.dims == dims:
            return x
        if x.size != math.prod(dims):
            raise Damage(f"it takes {list(x.dims)} for {list(dims)}")
        if x.values is None:
            return self.reshape(x, dims)
        if (x.uid, dims) not in self._views:
            self._views[x.uid, dims] = self.constant(x.values, dims, self._fresh(f"{x.uid}/reshaped"))
        return self._views[x.uid, dims]

    def reshape(self, x: Value, dims: Shape) -> Value:
        return self.apply("Reshape", [x], dims, newShape=dims[::-1])

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        dims = tuple(x.dims[axis] for axis in order)
        if x.values is not None:
            return self.constant(x.values.reshape(x.dims, order="F").transpose(order).ravel("F"), dims)
        return self.apply("TransposeAxes", [x], dims, axisVec=[Axis(axis) for axis in order])

    def scalar(self, number: float) -> Value:
        with np.errstate(over="ignore"):
            return self.constant(np.array([number], self.node.dtype), ())

    def constant(self, values: HostArray, dims: Shape, uid: str = "") -> Value:
        if values.size != math.prod(_sound(dims)):
            raise Damage(f"it holds {values.size:,} values for the shape {list(dims)}")
        uid, tensor = uid or self._fresh(f"{self.node.name}/constant"), StoredTensor(values.dtype, dims[::-1], b"")
        tensor.data = values.astype(tensor.stored_type, copy=False).data
        self._variable(uid, CONSTANT_KIND, dims, [], data_type=TYPE_CODES[values.dtype], value=tensor)
        return Value(uid, dims, STATIC, values)

    def input(self, dims: Shape, axis: str) -> Value:
        axes = dynamic_axes(axis)
        self._variable(self.node.name, INPUT_KIND, _sound(dims), axes, data_type=TYPE_CODES[self.node.dtype])
        return Value(self.node.name, dims, len(axes))

    def refer_ahead(self, x: Value) -> None:
        """State the shape of a result that may close a loop, as a v2 file does."""
        if self.network.nodes[x.uid].inputs and FREE not in x.dims:
            self._variables.setdefault(x.uid, {"uid": x.uid, "kind": PLACEHOLDER_KIND, "shape": x.dims[::-1]})

    def model(self) -> dict[str, Any]:
        root = self._fresh("outputs")
        functions = [*self._functions, _function(root, "Combine", self.network.outputs, {})]
        names = self._freed_names({uid for function in functions for uid in function["inputs"]})
        variables = {uid: record for uid, record in self._variables.items() if uid not in names.values()}
        for view, name in names.items():
            variables[view] = variables[view] | {"uid": name, "name": _label(name)}
        return {
            "root": root,
            "inputs": list(variables.values()),
            "primitive_functions": [f | {"inputs": [names.get(uid, uid) for uid in f["inputs"]]} for f in functions],
            "remarks": [sentence.replace("{}", _listed(nodes)) for sentence, nodes in self._remarks.items()],
        }

    def _freed_names(self, read: set[str]) -> dict[str, str]:
        """A parameter that is never read in its declared shape leaves its name to a view of it."""
        views = {name: view.uid for (name, _), view in self._views.items() if name not in read and view.uid in read}
        return {view: name for name, view in views.items()}

    def _variable(self, uid: str, kind: int, dims: Shape, axes: list[Axis], **more: Any) -> None:
        name = _label(uid) if uid in self.network.nodes else ""
        record = {"uid": uid, "name": name, "kind": kind, "shape": dims[::-1], "dynamic_axis": axes}
        self._variables[uid] = record | more

    def _fresh(self, stem: str) -> str:
        while True:
            self._uses[stem] += 1
            uid = stem if self._uses[stem] == 1 else f"{stem}_{self._uses[stem]}"
            if uid not in self.network.nodes:
                return uid


def _function(uid: str, op: str, inputs: Sequence[str], attributes: dict[str, Any]) -> dict[str, Any]:
    return {"uid": uid, "op": OPERATORS.index(op), "inputs": list(inputs), "outputs": [uid], "attributes": attributes}


def _label(name: str) -> str:
    """A file saved from Python wraps the user's name, which may be empty, together with a uid."""
    return name.partition(PYTHON_NAME)[2] if name.startswith(PYTHON_UID) else ""


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _sound(dims: Shape) -> Shape:
    sizes = [size for size in dims if size != FREE]
    if len(dims) > MAX_RANK or min(sizes, default=1) < 1 or math.prod(sizes) > MAX_ELEMENTS:
        raise Damage(f"it has the impossible shape {list(dims[: MAX_RANK + 1])}")
    return dims
