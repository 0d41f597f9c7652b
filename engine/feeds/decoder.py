"""A language model with a key-value cache: which input plays which part, and what each is fed in a step."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

from nodewise.engine.arrays.device import Device
from nodewise.engine.feeds.generated.dry_run import dry_run
from nodewise.engine.feeds.generated.uses import uses_of
from nodewise.engine.feeds.inputs import required_inputs
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_branches import FLAGS
from nodewise.engine.ir.graph import HostArray, Port, Sample
from nodewise.engine.ops.traits import nodes_inside

# The first name that the model has plays the part. So in an encoder-decoder model, the decoder's own come first.
TOKENS = ("decoder_input_ids", "input_ids", "tokens", "token_ids", "input_tokens", "ids")
MASKS = ("decoder_attention_mask", "attention_mask", "attn_mask", "mask")
POSITIONS = ("position_ids", "positions", "pos_ids")
CACHE_POSITIONS = ("cache_position", "input_pos", "write_indices")
PAST_LENGTHS = ("past_sequence_length", "past_seq_len", "past_length")
CROSS = re.compile(r"encoder|cross", re.IGNORECASE)
GROWING = re.compile(r"past|seq|len|time|total", re.IGNORECASE)
WRITES_IN_PLACE = {"GroupQueryAttention", "TensorScatter", "ScatterND", "ScatterElements"}
TOKEN_TYPES = TensorProto.INT32, TensorProto.INT64
CONTEXT_LENGTH = 12  # Of a generated encoder's result.


@dataclass(frozen=True)
class Progress:
    """How far a batch has come."""

    mask: HostArray  # [batch, tokens so far], with 0 at padding.
    cache: Mapping[str, HostArray]  # By input. Empty before the first step.


@dataclass(frozen=True)
class Decoder:
    model: Model
    states: Mapping[str, str]
    tokens: Port
    logits: str
    parts: Mapping[str, Port]  # By the first of the usual names for the part.
    context: Sample = field(default_factory=dict)  # The other inputs, which stay the same. Their batch is 1.
    head_size: int = 1  # For a cache that leaves it open.

    @classmethod
    def of(cls, model: Model, states: Mapping[str, str]) -> "Decoder | None":
        ports = {port.name: port for port in required_inputs(model.graph) if port.name not in states}
        if not states or model.proto is None or any(port.kind != "tensor" for port in model.graph.inputs):
            return None
        integers = [port for port in ports.values() if port.dtype.kind == "i" and len(port.shape or ()) == 2]
        others = [port for port in integers if port.name not in (*MASKS, *POSITIONS)]
        tokens = next((ports[name] for name in TOKENS if name in ports), others[0] if len(others) == 1 else None)
        whole = {y.name for y in model.proto.graph.output if y.type.tensor_type.elem_type in TOKEN_TYPES}
        outputs = [name for name in model.graph.outputs if name not in (*states.values(), *whole)]
        logits = next((name for name in outputs if "logit" in name.lower()), outputs[0] if len(outputs) == 1 else None)
        if (
            tokens not in integers
            or tokens is None
            or logits is None
            or any(not p.shape for p in _ports(model, states))
        ):
            return None
        masks = MASKS[:1] if tokens.name == TOKENS[0] else MASKS  # A plain mask is then the encoder's.
        named = {
            names[0]: port
            for names in (masks, POSITIONS, CACHE_POSITIONS, FLAGS, PAST_LENGTHS)
            if (port := next((ports[name] for name in names if name in ports), None))
        }
        decoder = cls(model, states, tokens, logits, named)
        return decoder if decoder._is_known_form() else None

    def _is_known_form(self) -> bool:
        """A cache that slides, or a mask that the caller has to shape, follows rules that the graph does not show."""
        (batch, length), mask = self.tokens.shape or (0, 0), self.parts.get(MASKS[0])
        fits = all(isinstance(size, str) or size == 1 for size in (batch, length))
        has_ports = not any(port.name.startswith("past") and not CROSS.search(port.name) for port in self.others)
        is_plain_mask = mask is None or len(mask.shape or ()) == 2
        return (
            fits and has_ports and is_plain_mask and (self.capacity is None or bool(self._operators & WRITES_IN_PLACE))
        )

    @cached_property
    def _operators(self) -> set[str]:
        return {inner.op for node in self.model.graph.nodes for inner in (node, *nodes_inside(node))}

    @cached_property
    def others(self) -> list[Port]:
        """The inputs of the context. With no branch to compute it, the encoder's cache is among them."""
        taken = {self.tokens.name, *(port.name for port in self.parts.values()), *self.states}
        return [port for port in required_inputs(self.model.graph) if port.name not in taken]

    @cached_property
    def capacity(self) -> int | None:
        """The tokens that a cache of a fixed size holds."""
        own = [port for port in _ports(self.model, self.states) if not CROSS.search(port.name)]
        if any(self._growing_axis(port) is not None for port in own):
            return None
        return max((int(size) for port in own for size in (port.shape or ())[-2:-1]), default=0)

    @property
    def takes_many(self) -> bool:
        """Whether one run takes several tokens."""
        return isinstance((self.tokens.shape or ())[1], str)

    @property
    def takes_padding(self) -> bool:
        return self.takes_many and MASKS[0] in self.parts and isinstance((self.tokens.shape or ())[0], str)

    @property
    def pads_on_the_left(self) -> bool:
        """GroupQueryAttention is told only how many tokens each row has."""
        return "GroupQueryAttention" not in self._operators and self.capacity is None

    @property
    def is_told_positions(self) -> bool:
        return POSITIONS[0] in self.parts

    @cached_property
    def vocabulary(self) -> int | None:
        """The rows of the table that the tokens index, or else the declared size of the logits."""
        graph, proto = self.model.graph, self.model.proto
        lookups = (use.node for use in uses_of(graph)[self.tokens.name] if use.op.startswith("Gather"))
        tables = [table for node in lookups if (table := graph.stored(node.inputs[0])) is not None and table.ndim > 1]
        outputs = (value for value in (proto.graph.output if proto else ()) if value.name == self.logits)
        declared = [size.dim_value for value in outputs for size in value.type.tensor_type.shape.dim[-1:]]
        return min(map(len, tables), default=0) or next(iter(declared), 0) or None

    def _growing_axis(self, port: Port) -> int | None:
        free = [axis for axis, size in enumerate(port.shape or ()) if isinstance(size, str)]
        free = [axis for axis in free if axis != self._batch_axis(port)]
        return next((axis for axis in free if GROWING.search(str((port.shape or ())[axis]))), free[0] if free else None)

    def _batch_axis(self, port: Port) -> int:
        """Keys and values may be stacked along an axis before it."""
        shape, batch = port.shape or (), (self.tokens.shape or ())[0]
        return (
            shape.index(batch) if batch != "?" and isinstance(batch, str) and batch in shape else int(len(shape) == 5)
        )

    def _empty(self, port: Port, batch: int) -> HostArray:
        sizes = {self._growing_axis(port): 0, self._batch_axis(port): batch}
        shape = [
            s if isinstance(s, int) else sizes.get(axis, self.head_size) for axis, s in enumerate(port.shape or ())
        ]
        return np.zeros(shape, port.dtype)

    def with_head_size(self, device: Device) -> "Decoder":
        """onnxruntime-genai leaves it open. The first attention's queries show it."""
        if not any(sum(isinstance(size, str) for size in p.shape or ()) > 2 for p in _ports(self.model, self.states)):
            return self
        last = dry_run(device, self.model.graph, self.feeds([[0]], None)[0]).last
        if last is None or "num_heads" not in last.node.attributes:
            return self
        attributes, is_packed = last.node.attributes, not any(last.node.inputs[1:2])
        heads = attributes["num_heads"] + 2 * attributes.get("kv_num_heads", attributes["num_heads"]) * is_packed
        return replace(self, head_size=last.shapes[0][-1] // heads)

    def feeds(
        self, tokens: Sequence[Sequence[int]], before: Progress | None, real: HostArray | None = None
    ) -> tuple[Sample, HostArray]:
        """The inputs for these new tokens, of which the `real` ones are no padding, and the mask with them."""
        ids = np.array(tokens, self.tokens.dtype)
        (batch, count), real = ids.shape, np.ones(ids.shape, np.int64) if real is None else real
        mask = np.concatenate([before.mask, real], axis=1) if before else real
        total = mask.shape[1]
        values = {
            MASKS[0]: mask,
            POSITIONS[0]: np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -count:],
            CACHE_POSITIONS[0]: np.arange(total - count, total),
            FLAGS[0]: np.array(before is not None),
            PAST_LENGTHS[0]: np.array(total - count),
        }
        sample = {name: _for_batch(array, batch) for name, array in self.context.items()} | {self.tokens.name: ids}
        sample |= {port.name: _shaped(values[part], port, batch) for part, port in self.parts.items()}
        empty = {} if before else {port.name: self._empty(port, batch) for port in _ports(self.model, self.states)}
        return {**sample, **empty, **(before.cache if before else {})}, mask

    def miscounted(self, sample: Sample, tokens: int) -> list[str]:
        """The outputs that gave this sample a cache of another length than these tokens."""
        own = (port for port in _ports(self.model, self.states) if not CROSS.search(port.name))
        axes = {port.name: axis for port in own if (axis := self._growing_axis(port)) is not None}
        return [self.states[name] for name, axis in axes.items() if sample[name].shape[axis : axis + 1] != (tokens,)]

    def after(self, sample: Sample, mask: HostArray, outputs: Mapping[str, HostArray], is_first: bool) -> Progress:
        """The encoder's cache is computed once. Later steps give nothing in its place."""
        kept = {name for name in self.states if CROSS.search(name) and not is_first}
        return Progress(mask, {name: sample[name] if name in kept else outputs[y] for name, y in self.states.items()})


def _ports(model: Model, states: Mapping[str, str]) -> list[Port]:
    return [port for port in model.graph.inputs if port.name in states]


def _for_batch(array: HostArray, batch: int) -> HostArray:
    return np.repeat(array, batch, axis=0) if batch > 1 and array.ndim > 1 and len(array) == 1 else array


def _shaped(values: HostArray, port: Port, batch: int) -> HostArray:
    """A mask of a fixed length is filled up with padding."""
    shape = port.shape if port.shape is not None else values.shape
    if values.ndim == 2 and len(shape) == 2 and isinstance(shape[1], int) and shape[1] > values.shape[1]:
        values = np.pad(values, ((0, 0), (0, shape[1] - values.shape[1])))
    if port.name == "write_indices":  # One for each row: where its first new token goes.
        values = np.repeat(values[:1], batch)
    values = values[0] if values.ndim > len(shape) else values
    return np.array(values.reshape((1,) * (len(shape) - values.ndim) + values.shape), port.dtype, order="C")
