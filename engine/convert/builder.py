"""Writing the ONNX nodes that stand for one CNTK function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine.convert.names import Names
from engine.graph import DType, Node, Shape
from engine.ops.cntk.axes import with_rank

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def rule(*operators: str) -> Callable[[Rule], Rule]:
    """Register how these CNTK operators convert: `(region, *operands, **attributes)` gives the result's Value."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@dataclass(frozen=True)
class Value:
    """An ONNX tensor: `lead` dynamic axes, and then the static `shape`."""

    name: str
    lead: int
    shape: Shape
    dtype: DType

    def become(self, name: str, shape: Shape | None = None) -> "Value":
        return replace(self, name=name, shape=self.shape if shape is None else shape)


class Region:
    def __init__(self, source: Node, names: Names) -> None:
        self.source = source
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._names = names
        self._stem = names.of[source.outputs[0]]

    def emit(self, op: str, *inputs: Value | str, **attributes: Any) -> str:
        name = self._names.fresh(f"{self._stem}/{op}")
        operands = [operand.name if isinstance(operand, Value) else operand for operand in inputs]
        self.nodes.append(helper.make_node(op, operands, [name], name=name, **attributes))
        return name

    def constant(self, values: Any, dtype: DType | type = np.int64) -> str:
        name = self._names.fresh(f"{self._stem}/constant")
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def finish(self, value: Value, target: str) -> Value:
        """Give a result its public name."""
        if not self.nodes or self.nodes[-1].output[0] != value.name:
            self.emit("Identity", value)
        self.nodes[-1].name = self.nodes[-1].output[0] = target
        return value.become(target)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        return replace(x, name=self.emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)), dtype=dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Change the static shape. A 0 in the target leaves a dynamic axis as it is."""
        if shape == x.shape:
            return x
        return x.become(self.emit("Reshape", x, self.constant([*[0] * x.lead, *shape])), shape)

    def line_up(self, x: Value, lead: int, rank: int) -> Value:
        """Insert the axes that `x` lacks between its dynamic and its static ones."""
        missing = range(x.lead, lead + rank - len(x.shape))
        name = self.emit("Unsqueeze", x, self.constant(missing)) if missing else x.name
        return Value(name, lead, with_rank(x.shape, rank), x.dtype)

    def align(self, *operands: Value) -> tuple[list[str], Value]:
        """The operands, ready for ONNX's broadcasting, and a nameless Value for the result."""
        lead, shape = max(x.lead for x in operands), np.broadcast_shapes(*(x.shape for x in operands))
        # ONNX already lines up an operand that has no dynamic axes the way CNTK does.
        names = [self.line_up(x, lead, len(shape)).name if x.lead else x.name for x in operands]
        return names, Value("", lead, shape, operands[0].dtype)

    def shape_of(self, like: Value, static: Sequence[int]) -> str:
        """A shape tensor: the dynamic sizes of `like`, and then `static`."""
        if not like.lead:
            return self.constant(static)
        return self.emit("Concat", self.emit("Shape", like, end=like.lead), self.constant(static), axis=0)

    def as_batch(self, x: Value, sample: Shape) -> Value:
        """`x` with exactly one leading axis, as convolution, pooling and normalisation need it."""
        if x.lead == 1:
            return self.reshape(x, sample)
        return Value(self.emit("Reshape", x, self.constant([-1, *sample])), 1, sample, x.dtype)

    def from_batch(self, y: Value, like: Value, shape: Shape) -> Value:
        """Undo `as_batch`."""
        if like.lead == 1:
            return self.reshape(y, shape)
        return Value(self.emit("Reshape", y, self.shape_of(like, shape)), like.lead, shape, y.dtype)

    def pad(self, x: Value, ends: Sequence[tuple[int, int]], *fill: str, mode: str = "constant") -> Value:
        """Pad the last axes by (before, after); a negative amount crops."""
        ends = [*[(0, 0)] * (x.lead + len(x.shape) - len(ends)), *ends]
        if not np.any(ends):
            return x
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, ends[x.lead :], strict=True))
        return x.become(self.emit("Pad", x, self.constant(np.transpose(ends).ravel()), *fill, mode=mode), shape)
