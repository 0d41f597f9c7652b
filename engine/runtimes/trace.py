"""The runtime runs the model as written, and hands over every tensor that it can.

A trace that outgrows the memory budget is taken in segments of the graph, and kept in files.
"""

from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Literal, TypeVar

import numpy as np
import onnx
from onnx import helper

from nodewise.engine.arrays.device import Device, HostValue, on_host
from nodewise.engine.arrays.mapped import count_read, give_back_freed_memory, spilled
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.onnx_saving import exposing
from nodewise.engine.formats.onnx_subgraphs import model_of_body, model_of_segment
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ir.values import Array, Tensor, is_numbers
from nodewise.engine.runtimes.protocol import Arithmetic, Crash, Runtime, Session
from nodewise.engine.runtimes.segments import (
    HEAVY_BYTES,
    Segment,
    guessed_bytes,
    measured_segments,
    room_for_a_trace,
    weight_bytes,
)

Found = TypeVar("Found")
SPILLED_BYTES = 1 << 12  # Smaller tensors stay in memory.
INT32_ENDS = (-(2**31), 2**31 - 1)


@dataclass(frozen=True)
class Trace:
    device: Device
    # Constants and inputs too. An array of numbers may lie on the device, and anything else is as `HostValue` says.
    arrays: Mapping[str, Array]
    providers: Mapping[str, str | None]  # By node name.
    # A second run of a float16 model, in which each node read exactly the tensors that are shown. See _with_barriers.
    rounded: "Trace | None" = None
    segments: int = 1
    arithmetic: Arithmetic = field(default_factory=Arithmetic)  # If that compiles, tensors may be missing.
    is_folded: bool = False  # The runtime ran it only with its basic optimisations.

    def tensor(self, name: str) -> Tensor | None:
        return self.device.upload(self.arrays[name]) if name in self.arrays else None

    def ran_on(self, node: Node, provider: Literal["CPU", "CUDA"]) -> bool:
        """False for both if onnxruntime does not say."""
        return self.providers.get(node.name) == f"{provider}ExecutionProvider"

    def on_host(self, name: str) -> HostValue:
        """None if there is no such tensor."""
        value = self.arrays.get(name)
        return on_host(value) if is_numbers(value) else value


def _with_barriers(proto: onnx.ModelProto, narrow: Collection[str]) -> onnx.ModelProto:
    """Make every consumer of these tensors read them in their own type.

    The CPU provider computes chains of float16 nodes in float32, and hands over a rounded copy of what the next node
    really reads. It cannot skip the rounding across an Identity whose result is an output.
    """
    for node in list(proto.graph.node) if narrow else ():
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = before = f"{name} (before rounding)"
                proto.graph.node.append(helper.make_node("Identity", [before], [name], name=before))
    return proto


def _in_a_file(made: Mapping[str, Array], but: Container[str]) -> dict[str, HostArray]:
    return spilled({n: v for n, v in made.items() if n not in but and is_numbers(v) and v.nbytes >= SPILLED_BYTES})


def _constants(graph: Graph) -> dict[str, Array]:
    """What the Constant nodes hold, but for those that make an output."""
    inner = (name for name in graph.producers if name not in graph.outputs)
    return {name: value for name in inner if isinstance(value := graph.stored(name), np.ndarray)}


def _as_compiled(graph: Graph, traced: Mapping[str, Array]) -> dict[str, Array]:
    """To a compiler a Constant is a weight, which it need not hand over.

    Many hold int64 in 32 bits, and cut the "to the end" of a Slice down to that. An inner tensor with such a value is
    left out, so that the nodes which read it are judged from its right value.
    """

    def is_cut_down(value: Array) -> bool:
        return is_numbers(value) and value.dtype == np.int64 and bool(np.isin(on_host(value), INT32_ENDS).any())

    kept = {name: value for name, value in traced.items() if name in graph.outputs or not is_cut_down(value)}
    return _constants(graph) | kept


class Tracer:
    """Opens onnxruntime's sessions on first use. Those of the whole graph are kept, unless it is needed only `once`."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        graph: Graph,
        device: Device,
        runtime: Runtime,
        deployment: Deployment | None = None,
        once: bool = False,
        is_body: bool = False,
    ) -> None:
        self._once, self._is_body = once, is_body
        self._proto, self._graph, self._device = proto, graph, device
        self._runtime, self._deployment = runtime, deployment
        self._inner: dict[tuple[Node, Body], Tracer] = {}
        self._sessions: dict[bool, Session] = {}  # By whether they have barriers.
        self._types: dict[str, str] = {}  # As onnxruntime writes them.
        self._ranked: set[str] = set()  # The tensors whose rank it infers.
        self._providers: dict[str, str | None] = {}
        self._retreats = 0  # How many times fewer tensors had to be exposed.

    @property
    def graph(self) -> Graph:
        return self._graph

    def plan(self, sample: Mapping[str, HostArray]) -> list[Segment]:
        graph, weights, strict = self._graph, weight_bytes(self._graph), self._device.strict
        if not self._runtime.is_live or self._retreats:
            return [graph.nodes]
        room = room_for_a_trace(self._device) - 2 * weights
        if weights <= HEAVY_BYTES and room > 0:
            session = self._retreating(lambda: self._whole(()))
            if self._retreats or guessed_bytes(session, graph, sample, strict) <= room:
                return [graph.nodes]
        give_back_freed_memory()
        return measured_segments(self._runtime.output_sizes(self._proto, sample), graph, sample, self._device)

    def trace(self, sample: Mapping[str, HostArray], segments: Sequence[Segment] = ()) -> Trace:
        return self.traces([sample], segments)[0]

    def traces(self, samples: Sequence[Mapping[str, HostArray]], segments: Sequence[Segment] = ()) -> list[Trace]:
        """The last sample is to be the largest. Each session serves them all, and what weights make is kept once."""
        segments = segments or self.plan(samples[-1])
        plain = self._retreating(lambda: self._run(samples, [self._graph.nodes] if self._retreats else segments, ()))
        if plain[0].arithmetic.compiles:  # No barrier holds there.
            return plain
        if not (narrow := {name for name in self._graph.producers if self._types[name] == "tensor(float16)"}):
            return plain
        return [replace(a, rounded=b) for a, b in zip(plain, self._run(samples, segments, narrow), strict=True)]

    def _retreating(self, attempt: Callable[[], Found]) -> Found:
        """A compiler may fail on a tensor that only this check asks for. So a crash stands only with none exposed."""
        before = self._retreats
        while True:
            try:
                return attempt()
            except Crash as crash:
                if crash.lacks_memory or len(self._exposures) == 1:
                    raise
                self._sessions.clear()
                self._retreats += 1
                if self._retreats == len(self._exposures):
                    self._retreats = before
                    raise

    @cached_property
    def _exposures(self) -> list[tuple[list[str], Deployment | None]]:
        """The tensors to ask for, ever fewer: all, no weights, no shapes, those with several readers, and none.

        Each set is tried as written, and then with constants folded, which some providers rely on.
        """
        graph, runtime = self._graph, self._runtime
        weights = _constants(graph) if runtime.written_arithmetic.compiles else {}
        every = [name for name in graph.producers if name not in weights]
        if not (runtime.written_arithmetic.compiles and runtime.is_live) or self._is_body:
            return [(every, None)]
        wiring = Wiring(graph, (port.name for port in graph.inputs if port.name not in graph.constants))
        varying = [name for name in every if name in wiring.varying]
        values = [name for name in varying if name not in wiring.sizes]
        forks = [name for name in values if len(wiring.readers.get(name, ())) > 1]
        ways = (None, runtime.folding) if runtime.folding else (None,)
        return [(names, way) for names, _ in groupby([every, varying, values, forks, []]) for way in ways]

    def trace_body(
        self, node: Node, body: Body, values: Mapping[str, HostValue], sources: Mapping[str, str]
    ) -> tuple[Trace, "Tracer"]:
        """Run one of a node's bodies as a model. `sources` names the tensors of this model among its `values`."""
        if not body.graph.nodes:
            return Trace(self._device, {**body.graph.constants, **values}, {}), self
        if not self._runtime.is_live:
            raise Crash("A trace does not show the tensors inside a body.")
        if (node, body) not in self._inner:
            # Weights stay weights, since onnxruntime has other kernels for them.
            weights = {name: values[name] for name, source in sources.items() if self._is_weight(source)}
            types = {name: self._types.get(sources.get(name, "")) for name in values if name not in weights}
            proto, graph = model_of_body(self._proto, body, values, weights, types)
            self._inner[node, body] = Tracer(proto, graph, self._device, self._runtime, self._deployment, is_body=True)
        inner = self._inner[node, body]
        return inner.trace({port.name: values[port.name] for port in inner._graph.inputs}, [inner._graph.nodes]), inner

    def _is_weight(self, name: str) -> bool:
        if name in self._graph.producers:
            return self._graph.producers[name].op == "Constant"
        return all(port.name != name for port in self._graph.inputs)

    @cached_property
    def weights(self) -> dict[str, Array]:
        """The constants, moved to the device once if they take little of it."""
        constants, device = self._graph.constants, self._device
        if device.xp is np or weight_bytes(self._graph) > min(HEAVY_BYTES, room_for_a_trace(device) // 2):
            return dict(constants)
        return {n: device.place(a) if is_numbers(a) and a.dtype.isbuiltin != 2 else a for n, a in constants.items()}

    def _run(
        self, samples: Sequence[Mapping[str, HostArray]], segments: Sequence[Segment], narrow: Collection[str]
    ) -> list[Trace]:
        """A segment for which onnxruntime finds no memory is halved."""
        traced: list[dict[str, Array]] = [{} for _ in samples]
        varying = Wiring(self._graph, samples[0]).varying if samples[1:] else set()
        pending, count = deque(segments), 0
        while pending:
            nodes = pending.popleft()
            try:
                if is_whole := len(nodes) == len(self._graph.nodes):
                    runs: Iterable[dict[str, Array]] = (self._whole(narrow).run(x, self._device) for x in samples)
                else:
                    self._sessions.clear()
                    runs = self._part(nodes, samples, traced, narrow)
                for own, made in zip(traced, runs, strict=True):
                    shared = {} if own is traced[0] else {n: traced[0].get(n, made[n]) for n in made.keys() - varying}
                    own |= made | shared | ({} if is_whole else _in_a_file(made, shared))
                    del made  # Before the next segment runs.
                count += 1
            except (Crash, MemoryError) as error:
                if len(nodes) < 2 or (isinstance(error, Crash) and not error.lacks_memory):
                    raise
                pending.extendleft([nodes[len(nodes) // 2 :], nodes[: len(nodes) // 2]])
        if self._once:
            self._sessions.clear()
        arithmetic, is_folded = self._runtime.written_arithmetic, bool(self._exposures[self._retreats][1])
        traced = [_as_compiled(self._graph, own) for own in traced] if arithmetic.compiles else traced
        return [
            Trace(self._device, {**self.weights, **sample, **own}, self._providers, None, count, arithmetic, is_folded)
            for sample, own in zip(samples, traced, strict=True)
        ]

    def _whole(self, narrow: Collection[str]) -> Session:
        if bool(narrow) not in self._sessions:
            proto = exposing(self._proto, self._exposures[self._retreats][0])
            self._sessions[bool(narrow)] = self._open(proto, self._graph.nodes, narrow)
        return self._sessions[bool(narrow)]

    def _part(
        self,
        nodes: Segment,
        samples: Sequence[Mapping[str, HostArray]],
        traced: Sequence[Mapping[str, HostValue]],
        narrow: Collection[str],
    ) -> Iterator[dict[str, HostValue]]:
        proto, given = model_of_segment(self._proto, self._graph, nodes, traced[0], self._types, self._ranked)
        session = self._open(proto, nodes, narrow)
        for sample, own in zip(samples, traced, strict=True):
            feeds = {name: own[name] for name in given}
            feeds |= {value.name: sample[value.name] for value in proto.graph.input if value.name in sample}
            for value in filter(is_numbers, feeds.values()):
                count_read(value)
            yield session.run(feeds)

    def _open(self, proto: onnx.ModelProto, nodes: Segment, narrow: Collection[str]) -> Session:
        if folding := self._exposures[self._retreats][1]:
            session = self._runtime.open_as_deployed(proto, folding)
        else:
            session = self._runtime.open_as_written(_with_barriers(proto, narrow), self._deployment)
        if not narrow:
            self._types |= {value.name: value.type for value in (*session.inputs, *session.outputs)}
            self._ranked |= {value.name for value in session.outputs if value.shape}
            self._providers |= {node.name: session.provider_of(node.name) for node in nodes}
        return session
