"""The vectors in and before a loop as affine functions of its inputs, its states and its nonlinear results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.arrays.device import CPU
from nodewise.engine.cntk.convert.builder import Context
from nodewise.engine.cntk.ops import axes
from nodewise.engine.cntk.ops.sizes import Free
from nodewise.engine.cntk.v2.loops import Loop
from nodewise.engine.errors import Unsupported
from nodewise.engine.interpret.evaluate import evaluate
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import HostArray, Node, Shape
from nodewise.engine.ir.values import Tensor
from nodewise.engine.ops.registry import tensor_of

COPIES = ("Block", "NoOp", "Pass", "StopGradient", "Dropout")
# A wider input is not worth the square matrix that slicing or splicing it takes.
WIDEST_IDENTITY = 4096


class NoMatch(Exception):
    """The loop is not of the form that was tried."""


@dataclass(frozen=True)
class Affine:
    """bias + the sum of `vector @ matrix` over the terms. A one-dimensional matrix stands for a diagonal one."""

    terms: Mapping[str, HostArray]
    bias: HostArray
    shape: Shape

    def scaled(self, factor: HostArray | float) -> "Affine":
        return Affine({uid: m * factor for uid, m in self.terms.items()}, self.bias * factor, self.shape)


def _dense(matrix: HostArray) -> HostArray:
    if matrix.ndim == 1 and len(matrix) > WIDEST_IDENTITY:
        raise NoMatch
    return np.diag(matrix) if matrix.ndim == 1 else matrix


def _sum(a: Affine, b: Affine) -> Affine:
    if len(a.bias) != len(b.bias):
        raise NoMatch
    shared = {uid: _dense(a.terms[uid]) + _dense(b.terms[uid]) for uid in a.terms if uid in b.terms}
    return Affine({**a.terms, **b.terms, **shared}, a.bias + b.bias, max(a.shape, b.shape, key=len))


def _is_vector(shape: Shape) -> bool:
    return not any(isinstance(size, Free) for size in shape) and all(size == 1 for size in shape[:-1])


class Forms:
    """Raises NoMatch unless every value in the loop is a vector, made by a function whose shape is plain."""

    def __init__(self, context: Context, loop: Loop, shapes: Mapping[str, Shape]) -> None:
        self.sources: set[str] = set()
        self.absorbed: set[str] = set()
        self._context, self._makers = context, {uid: node for node in loop.steps for uid in node.outputs}
        self._widths: dict[str, int] = {}
        self._forms = {
            delay.outputs[0]: self._atom(delay.outputs[0], shapes[delay.outputs[0]]) for delay in loop.delays
        }
        states = {self.origin(delay.inputs[0]) for delay in loop.delays}
        for node in loop.steps:
            uid, form = node.outputs[0], self._affine(node)
            if form is None or uid in states:  # A gate may read the new state, which must keep its own name for that.
                form = self._atom(uid, form.shape if form else self._nonlinear_shape(node))
            self._forms[uid] = form
        if any(self.of(delay.inputs[0]).shape != shapes[delay.outputs[0]] for delay in loop.delays):
            raise NoMatch

    def origin(self, uid: str) -> str:
        while uid in self._makers and self._makers[uid].op in COPIES:
            uid = self._makers[uid].inputs[0]
        return uid

    def maker(self, uid: str, *ops: str) -> Node | None:
        node = self._makers.get(self.origin(uid))
        return node if node is not None and node.op in ops else None

    def width(self, atom: str) -> int:
        return self._widths[atom]

    def matrix(self, form: Affine, atom: str) -> HostArray:
        return _dense(form.terms[atom]) if atom in form.terms else np.zeros((self.width(atom), len(form.bias)))

    def of(self, uid: str) -> Affine:
        if uid not in self._forms:
            self._forms[uid] = self._before_loop(uid)
        return self._forms[uid]

    def _atom(self, uid: str, shape: Shape) -> Affine:
        if not _is_vector(shape):
            raise NoMatch
        width = self._widths[uid] = math.prod(shape)
        return Affine({uid: np.ones(width)}, np.zeros(width), shape)

    def _nonlinear_shape(self, node: Node) -> Shape:
        shapes = [self.of(uid).shape for uid in node.inputs]
        if node.op not in ("Sigmoid", "StableSigmoid", "Tanh", "ReLU", "ElementTimes"):
            raise NoMatch
        return axes.broadcast(*shapes)

    def _source(self, uid: str) -> Affine:
        value = self._context.values[uid]
        if value.lead != 2 or value.dtype != np.float32:
            raise NoMatch
        self.sources.add(uid)
        return self._atom(uid, value.shape)

    def _operand(self, uid: str) -> Affine:
        """Merging a product with one before the loop, such as an embedding, would only make the weights larger."""
        return self._source(uid) if uid in self._context.values else self.of(uid)

    def _before_loop(self, uid: str) -> Affine:
        """The projection of the input does not depend on the state, so CNTK has it outside the loop."""
        node = self._context.graph.producers.get(uid)
        if node is not None and self._projects(node) and (form := self._affine(node)):
            self.absorbed.add(uid)
            return form
        return self._source(uid)

    def _projects(self, node: Node) -> bool:
        producers = self._context.graph.producers
        if node.op in (*COPIES, "Plus", "Minus", "Slice", "ElementTimes"):
            return any(self._projects(producers[uid]) for uid in node.inputs if uid in producers)
        return node.op == "Times" and node.dynamic_ranks == (0, 2)

    def _constant(self, uid: str) -> HostArray | None:
        """The value of a parameter, or of a function of parameters alone."""
        graph = self._context.graph
        if graph.dynamic_ranks[uid]:
            return None
        nodes = graph.upstream([uid])
        read = {uid, *(name for node in nodes for name in node.inputs)}
        known: dict[str, Tensor] = {name: CPU.upload(graph.constants[name]) for name in read & set(graph.constants)}
        for node in nodes:
            try:
                results = evaluate(CPU, node, [known.get(name) for name in node.inputs])
            except (Unsupported, Misfit):
                return None
            known.update((n, tensor_of(r)) for n, r in zip(node.outputs, results, strict=False) if r.support is None)
        self.absorbed.update(name for node in nodes for name in node.outputs)
        return np.asarray(known[uid].data, np.float64) if uid in known else None

    def _affine(self, node: Node) -> Affine | None:
        match node.op:
            case op if op in COPIES:
                return self.of(node.inputs[0])
            case "Plus" | "Minus" | "ElementTimes":
                return self._elementwise(node)
            case "Times":
                return self._product(node)
            case "Slice":
                return self._slice(self.of(node.inputs[0]), node)
            case "Splice":
                return self._splice(list(map(self._operand, node.inputs)), node)
        return None

    def _elementwise(self, node: Node) -> Affine | None:
        constants = [self._constant(uid) for uid in node.inputs]
        forms = [self.of(uid) for uid, constant in zip(node.inputs, constants, strict=True) if constant is None]
        if not forms or (node.op == "ElementTimes" and len(forms) == 2):
            return None
        for index, constant in enumerate(constants):
            if constant is not None:
                shape = axes.broadcast(constant.shape, forms[0].shape)
                if not _is_vector(shape) or math.prod(shape) != len(forms[0].bias):
                    raise NoMatch
                vector = np.broadcast_to(constant, shape).reshape(-1)
                if node.op == "ElementTimes":
                    return replace(forms[0].scaled(vector), shape=shape)
                forms.insert(index, Affine({}, vector, shape))
        return _sum(forms[0], forms[1].scaled(-1.0) if node.op == "Minus" else forms[1])

    def _product(self, node: Node) -> Affine | None:
        w, uid = self._constant(node.inputs[0]), node.inputs[1]
        if w is None or w.ndim != 2 or node.attributes.get("outputRank", 1) != 1 or len(node.inputs) > 2:
            return None
        x = self._operand(uid)
        if len(x.bias) != len(w):
            raise NoMatch
        terms = {atom: m[:, None] * w if m.ndim == 1 else m @ w for atom, m in x.terms.items()}
        return Affine(terms, x.bias @ w, (*x.shape[:-1], w.shape[1]))

    def _slice(self, x: Affine, node: Node) -> Affine:
        ranges = axes.sliced_ranges(x.shape, node.attributes)
        if set(ranges) != {len(x.shape) - 1}:
            raise NoMatch
        cells = list(ranges[len(x.shape) - 1])
        terms = {uid: _dense(matrix)[:, cells] for uid, matrix in x.terms.items()}
        return Affine(terms, x.bias[cells], (*x.shape[:-1], len(cells)))

    def _splice(self, parts: Sequence[Affine], node: Node) -> Affine:
        position, shapes = axes.spliced([part.shape for part in parts], node.attributes["axis"])
        if position != len(shapes[0]) - 1:
            raise NoMatch
        atoms = dict.fromkeys(uid for part in parts for uid in part.terms)
        terms = {uid: np.concatenate([self.matrix(part, uid) for part in parts], axis=1) for uid in atoms}
        bias = np.concatenate([part.bias for part in parts])
        return Affine(terms, bias, (*shapes[0][:-1], len(bias)))
