"""One deployment of a model, checked on one sample after another."""

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx

from nodewise.engine.arrays.device import CPU, Device, HostValue
from nodewise.engine.arrays.mapped import remove_when_unused, require_room, scratch_path
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.folder import DiskFolder
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.formats.onnx_weights import Place, load_weights
from nodewise.engine.ir.graph import Graph, HostArray, Node, draws
from nodewise.engine.ir.values import Tensor
from nodewise.engine.pairs.derived import TF32_UNIT, Derived, is_product
from nodewise.engine.pairs.faults import Fault, faults_of, match_pair
from nodewise.engine.pairs.matching import Match, Pair
from nodewise.engine.pairs.replay import EXACT, Loss
from nodewise.engine.pairs.twins import same_values
from nodewise.engine.runtimes.onnxruntime.io_binding import run_session
from nodewise.engine.runtimes.onnxruntime.session import Crash, Saving, crashes, open_as_deployed
from nodewise.engine.runtimes.segments import HEAVY_BYTES, Segment, weight_bytes
from nodewise.engine.runtimes.trace import Trace, Tracer

IsWrong = Callable[[Node], bool]  # Whether onnxruntime miscomputes a node as it is written.


@dataclass(frozen=True)
class Outcome:
    crash: Crash | None = None
    faults: list[Fault] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # Outputs.
    unproven: list[str] = field(default_factory=list)  # Tensors that the engine could not hold to anything.
    outputs: Mapping[str, HostArray] = field(default_factory=dict)  # What the user gets.
    nodes: int = 0  # Of the optimised graph.

    @property
    def healthy(self) -> bool:
        return self.crash is None and not self.faults


def _unseeded(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = nested_nodes(node for holder in (proto.graph, *proto.functions) for node in holder.node)
    random = (node for node in nodes if draws(node.op_type) or (node.op_type == "Dropout" and len(node.input) > 2))
    standard = (node for node in random if node.domain in ("", "ai.onnx"))
    return [node for node in standard if all(attribute.name != "seed" for attribute in node.attribute)]


def seeded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Two sessions draw alike, run for run, if every random node has a seed."""
    proto = copy.deepcopy(proto) if _unseeded(proto) else proto
    for seed, node in enumerate(_unseeded(proto), 1):
        node.attribute.append(onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return proto


@dataclass
class Deployed:
    model: onnx.ModelProto
    graph: Graph
    device: Device
    deployment: Deployment
    once: bool = False  # There is only one sample, so a session's memory is given back as soon as it has run.
    _unused: list[Any] = field(default_factory=list, init=False)  # The session that saved the graph, until it runs.
    _session: Any = field(default=None, init=False)

    @cached_property
    def _optimised(self) -> tuple[Graph, Tracer, object]:
        """The graph that onnxruntime really runs, its tracer, and the keeper of its weights' file."""
        weights, title = weight_bytes(self.graph), "The graph that onnxruntime saved"
        require_room(weights)  # Otherwise a full disk would look like a crash.
        saving = Saving(scratch_path(), scratch_path(), to_run=weights <= HEAVY_BYTES)
        try:
            with crashes(self.device):
                self._unused = [open_as_deployed(self.model, self.device, self.deployment, saving)][: saving.to_run]
                proto = onnx.load(saving.model, "protobuf", load_external_data=False)
        finally:
            saving.model.unlink()
            keeper = remove_when_unused(saving.weights)
        place = Place(DiskFolder(title, saving.model.parent), saving.model.name)
        keepers = (
            keeper,
            load_weights(proto, title, place),
        )
        graph = read_graph(proto, title)
        return graph, Tracer(proto, graph, self.device, self.deployment.provider_options, self.once), keepers

    def _outputs(self, fed: Mapping[str, HostArray], keep: bool) -> dict[str, HostValue]:
        """Random nodes draw as in the trace only if the two sessions have run equally often.

        So the caller is to `keep` this session exactly when the tracer keeps its own.
        """
        with crashes(self.device):
            session = self._session if keep else None
            self._session = None
            session = session or (self._unused or [open_as_deployed(self.model, self.device, self.deployment)]).pop()
            outputs = run_session(session, fed)
        self._session = session if keep else None
        return outputs if keep else copy.deepcopy(outputs)  # They would keep the session's memory.

    def _allowance(self, derived: Derived, theirs: list[Node], ours: list[Node], want: Tensor) -> Loss:
        # This kernel's accuracy level, which onnxruntime documents, has it quantise its input too.
        if loss := derived.quantisation(node for node in theirs if node.op == "MatMulNBits"):
            return Loss(step=loss.step)
        tf32 = self.device.provider != CPU.provider and self.deployment.provider_options.get("use_tf32") != "0"
        return Loss(unit=TF32_UNIT) if tf32 and any(map(is_product, theirs)) else EXACT

    def check(self, feeds: Mapping[str, HostArray], is_wrong: IsWrong) -> Outcome:
        return self.run(feeds)(is_wrong)

    def run(self, feeds: Mapping[str, HostArray]) -> Callable[[IsWrong], Outcome]:
        """Run the model as the user would. The function that is returned does the rest of the check."""
        try:
            optimised, tracer, _ = self._optimised
            wanted = {port.name for port in optimised.inputs}
            fed = {name: array for name, array in feeds.items() if name in wanted}
            # The saved graph does not always load again. The outputs are then all that can be seen.
            segments = []
            with contextlib.suppress(Crash):
                segments = tracer.plan(fed)
            outputs = self._outputs(fed, keep=len(segments) <= 1 and not self.once)
        except Crash as crash:
            crashed = Outcome(crash)
            return lambda _: crashed
        return partial(self._judge, feeds, fed, segments, outputs)

    def _judge(
        self,
        feeds: Mapping[str, HostArray],
        fed: Mapping[str, HostArray],
        segments: list[Segment],
        outputs: Mapping[str, HostValue],
        is_wrong: IsWrong,
    ) -> Outcome:
        optimised, tracer, _ = self._optimised
        traced = blind = Trace(self.device, {**optimised.constants, **fed}, {})
        with contextlib.suppress(Crash):
            traced = tracer.trace(fed, segments) if segments else blind
        # The trace gives the deployed outputs bit for bit, as a rule. Where it does not, it is these that count.
        doubted = [name for name, value in outputs.items() if not _identical(traced.on_host(name), value)]

        def judged(trace: Trace, shown: Mapping[str, HostValue], doubted: Collection[str]) -> Outcome:
            # With no inner tensor to go on from, a node that the optimiser left alone has to be computed too.
            doubted = optimised.producers.keys() if trace is blind else doubted
            derived = Derived(optimised, replace(trace, arrays={**trace.arrays, **shown}), fed, doubted)
            inputs, ends = {name: Match(name, "name") for name in fed}, {name: name for name in self.graph.outputs}
            pair = Pair(self.device, self.graph, feeds, derived, inputs, ends, self._allowance, False, is_wrong)
            matching = match_pair(pair)
            unjudged = [name for name in ends if name in matching.matches and matching.matches[name].unjudged]
            return Outcome(None, faults_of(matching), unjudged, matching.unproven(), outputs, len(optimised.nodes))

        if self.device.provider == CPU.provider or not doubted or traced is blind:
            return judged(traced, outputs, doubted)
        # CUDA picks kernels by timing them, and some add in any order, so two runs can differ from the first layer on.
        # The trace is then judged by itself, and the deployed outputs by the tolerance of the whole model.
        inner = judged(traced, {}, ())
        return inner if inner.faults else replace(judged(blind, outputs, doubted), unproven=inner.unproven)


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return same_values(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_identical, a, b))
    return type(a) is type(b) and bool(a == b)
