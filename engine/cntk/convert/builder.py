"""Writing the ONNX nodes that stand for one CNTK function."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nodewise.engine.cntk.convert.layouts import PLAIN, Layout
from nodewise.engine.cntk.convert.names import Names
from nodewise.engine.cntk.ops.axes import broadcast, with_rank
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import DType, Graph, Node, Shape

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}
INT64, BOOL, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("int64", "bool", "float32", "float64"))
# Their operands keep their own types. Those of any other function are cast to the type of its result.
MIXED_TYPES = ("Cast", "BatchNormalization", "Recurrence", "ReconcileDynamicAxis")
# The last opset at which onnxruntime's CPU provider has a kernel.
LAST_OPSETS = dict.fromkeys(
    ("MaxRoiPool", "RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike"), 21
)


def rule(*operators: str) -> Callable[[Rule], Rule]:
    """Register how these CNTK operators convert: `(region, *operands, **attributes)` gives the result's Value."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@dataclass(frozen=True)
class Value:
    """An ONNX tensor: `lead` dynamic axes, and then the static `shape`, whose sizes may be Free."""

    name: str
    lead: int
    shape: Shape
    dtype: DType

    def become(self, name: str, shape: Shape | None = None) -> "Value":
        return replace(self, name=name, shape=self.shape if shape is None else shape)

    def declared(self, dynamic: Sequence[str | None] | None = None) -> onnx.ValueInfoProto:
        static = [None if isinstance(size, Free) else size for size in self.shape]
        sizes = [*(dynamic or [None] * self.lead), *static]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), sizes)


# An integer, or a list of them, stands for an int64 constant.
Operand = Value | str | int | list[int]


@dataclass(frozen=True)
class Context:
    """What the regions of one conversion share."""

    graph: Graph
    names: Names
    opset: int
    needed: Collection[str]  # The uids that a function reads, or that the model gives.
    values: dict[str, Value] = field(default_factory=dict)  # By uid.
    layouts: dict[str, Layout] = field(default_factory=dict)  # By uid, for those that are not plain.
    owners: dict[str, str] = field(default_factory=dict)  # The input that each input of lengths belongs to.


class Region:
    def __init__(self, source: Node, context: Context, names: Names | None = None) -> None:
        self.source, self.context, self.names = source, context, names or context.names
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.costs: list[str] = []  # What a form cost that was chosen only because onnxruntime runs it.
        self.absorbed: set[str] = set()  # Earlier functions' results that the region computes for itself.
        self.layout = PLAIN  # That of the function's results.
        self._operands: Sequence[Value] = ()
        self._constants: dict[tuple[DType, Shape, bytes], str] = {}
        self._stem = self.names.of[source.outputs[0]]

    def convert(self, operands: Sequence[Value]) -> tuple[Value | None, ...]:
        node = self.source
        if node.op not in MIXED_TYPES and node.result_type is not None:
            operands = [x if x.dtype == INT64 else self.cast(x, node.result_type) for x in operands]
        self._operands = operands
        results = RULES[node.op](self, *operands, **node.attributes)
        return results if isinstance(results, tuple) else (results,)

    def fresh(self, role: str) -> str:
        return self.names.fresh(f"{self._stem}/{role}")

    def require_opset(self, least: int) -> None:
        if self.context.opset < least:
            raise Unsupported(f"It needs opset {least} or later.")

    def emit_all(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        if self.context.opset > LAST_OPSETS.get(op, self.context.opset):
            raise Unsupported(f"It needs {op}, which onnxruntime has only up to opset {LAST_OPSETS[op]}.")
        outputs = [self.fresh(op) for _ in range(count)]
        operands = [x.name if isinstance(x, Value) else x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, operands, outputs, name=outputs[0], **attributes))
        return outputs

    def emit(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.emit_all(op, 1, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: DType | type = np.int64) -> str:
        with np.errstate(over="ignore"):
            array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.fresh("constant")
            self.initializers.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def finish(self, value: Value, target: str) -> Value:
        """Give a result its public name."""
        if not self.nodes or list(self.nodes[-1].output) != [value.name]:
            self.emit("Identity", value)
        self.nodes[-1].name = self.nodes[-1].output[0] = target
        return value.become(target)

    def as_type(self, x: Value | str, dtype: DType) -> str:
        return self.emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else replace(x, name=self.as_type(x, dtype), dtype=dtype)

    def narrowed(self, x: Value, op: str) -> Value:
        """`x` in a type for which onnxruntime has that operator."""
        if x.dtype != FLOAT64:
            return x
        self.costs.append(f"onnxruntime has no float64 {op}, so that is computed in float32, to about 7 digits")
        return self.cast(x, FLOAT32)

    def reduce(self, op: str, x: Operand, axes: Sequence[int], keep: bool = False) -> str:
        if op == "ReduceSum" or self.context.opset >= 18:
            return self.emit(op, x, list(axes), keepdims=int(keep))
        return self.emit(op, x, axes=list(axes), keepdims=int(keep))

    def size(self, x: Value | str, axis: int) -> str:
        """The size of an axis, as a scalar."""
        return self.emit("Gather", self.emit("Shape", x), axis)

    def count_to(self, end: Operand) -> str:
        return self.emit("Range", 0, end, 1)

    def _located(self, size: int, sources: Sequence[Value]) -> str | None:
        for x in (*sources, *self._operands):
            if size in x.shape:
                return self.emit("Gather", self.emit("Shape", x), [x.lead + x.shape.index(size)])
        return None

    def _sizes(self, sizes: Sequence[int], *sources: Value, head: Sequence[str] = ()) -> str:
        """A shape tensor. A free size is read from a tensor that has it, and else left for Reshape to infer."""
        if not head and not any(isinstance(size, Free) for size in sizes):
            return self.constant(sizes)
        parts: list[Operand] = [*head]
        for size in sizes:
            part = self._located(size, sources) if isinstance(size, Free) else [size]
            if isinstance(part, list) and parts and isinstance(parts[-1], list):
                parts[-1] += part
            else:
                parts.append(part or [-1])
        if sum(part.count(-1) for part in parts if isinstance(part, list)) > 1:
            raise Unsupported("It merges free sizes into more than one axis.")
        return head[0] if head and not sizes else self.emit("Concat", *parts, axis=0)

    def shape_of(self, like: Value, static: Sequence[int], *sources: Value) -> str:
        """A shape tensor: the dynamic sizes of `like`, and then `static`."""
        if like.lead and self.context.opset >= 15:
            head = [self.emit("Shape", like, end=like.lead)]
        else:
            head = [self.emit("Gather", self.emit("Shape", like), list(range(like.lead)))] if like.lead else []
        return self._sizes(static, like, *sources, head=head)

    def reshape(self, x: Value, shape: Shape, *sources: Value) -> Value:
        """Change the static shape. A 0 in the target leaves an axis as it is."""
        if shape == x.shape:
            return x
        sizes = [0 if isinstance(n, Free) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
        if sum(isinstance(size, Free) for size in sizes) == 1:
            sizes = [-1 if isinstance(size, Free) else size for size in sizes]
        return x.become(self.emit("Reshape", x, self._sizes([*[0] * x.lead, *sizes], x, *sources)), shape)

    def line_up(self, x: Value, lead: int, rank: int) -> Value:
        """Insert the axes that `x` lacks between its dynamic and its static ones."""
        missing = list(range(x.lead, lead + rank - len(x.shape)))
        return Value(self.emit("Unsqueeze", x, missing) if missing else x.name, lead, with_rank(x.shape, rank), x.dtype)

    def align(self, *operands: Value) -> tuple[list[str], Value]:
        """The operands, ready for ONNX's broadcasting, and a nameless Value for the result."""
        lead, shape = max(x.lead for x in operands), broadcast(*(x.shape for x in operands))
        # ONNX already lines up an operand that has no dynamic axes the way CNTK does.
        names = [self.line_up(x, lead, len(shape)).name if x.lead else x.name for x in operands]
        return names, Value("", lead, shape, operands[-1].dtype)

    def expand(self, x: Value, like: Value, shape: Shape) -> Value:
        """`x` broadcast to the dynamic axes of `like` and the static `shape`."""
        lined_up = self.line_up(x, like.lead, len(shape))
        source = lined_up if x.lead else x  # Expand itself lines up what has no dynamic axes.
        if x.lead == like.lead and all(n == 1 or own != 1 for own, n in zip(lined_up.shape, shape, strict=True)):
            return lined_up.become(lined_up.name, shape)
        wanted = [n if own == 1 else 1 for own, n in zip(lined_up.shape, shape, strict=True)]
        return lined_up.become(self.emit("Expand", source, self.shape_of(like, wanted)), shape)

    def as_batch(self, x: Value, sample: Shape) -> Value:
        """`x` with exactly one leading axis, as convolution, pooling and normalisation need it."""
        if x.lead == 1:
            return self.reshape(x, sample)
        return Value(self.emit("Reshape", x, self._sizes([-1 if x.lead else 1, *sample], x)), 1, sample, x.dtype)

    def from_batch(self, y: Value, like: Value, shape: Shape) -> Value:
        """Undo `as_batch`."""
        if like.lead == 1:
            return self.reshape(y, shape)
        return Value(self.emit("Reshape", y, self.shape_of(like, shape, y)), like.lead, shape, y.dtype)

    def sequence(self, uid: str, layout: Layout) -> Value:
        """An earlier function's result, laid out that way if it is a sequence. A folded one has one leading axis."""
        x = self.context.values[uid]
        return self.rearranged(x, self.context.layouts.get(uid, PLAIN), layout) if x.lead == 2 else x

    def rearranged(self, x: Value, given: Layout, wanted: Layout) -> Value:
        if given.like and wanted.like and given.time_first == wanted.time_first:
            return replace(x, lead=1)
        if given.like:
            x = self.from_batch(replace(x, lead=1), Value(given.like, 2, (), x.dtype), x.shape)
        if given.time_first != wanted.time_first:
            x = x.become(self.emit("Transpose", x, perm=[1, 0, *range(2, 2 + len(x.shape))]))
        return self.as_batch(x, x.shape) if wanted.like else x

    def pad(self, x: Value, ends: Sequence[tuple[int, int]], *fill: str, mode: str = "constant") -> Value:
        """Pad the last axes by (before, after); a negative amount crops."""
        ends = [*[(0, 0)] * (x.lead + len(x.shape) - len(ends)), *ends]
        if not np.any(ends):
            return x
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, ends[x.lead :], strict=True))
        return x.become(self.emit("Pad", x, self.constant(np.transpose(ends).ravel()), *fill, mode=mode), shape)

    def inside(self, x: Value | str, lengths: Value | str) -> Value:
        """[batch, time]: true at each step of `x` that is no gap."""
        # Every sequence on an input's axis is as wide as that input, so one mask serves them all.
        owner = self.context.owners.get(lengths.name) if isinstance(lengths, Value) else None
        steps = self.count_to(self.size(owner or x, 1))
        return Value(self.emit("Less", steps, self.emit("Unsqueeze", lengths, [1])), 2, (), BOOL)

    def filled(self, x: Value, lengths: Value, fill: float = 0) -> Value:
        """Inside the model, the gaps of a sequence hold whatever falls out. This puts `fill` there."""
        mask = self.line_up(self.inside(x, lengths), 2, len(x.shape))
        return x.become(self.emit("Where", mask, x, self.constant(fill, x.dtype)))
