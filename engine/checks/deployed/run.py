"""One deployment of a model, checked on one sample after another."""

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import onnx

from nodewise.engine.arrays.device import Device, HostValue
from nodewise.engine.arrays.mapped import remove_when_unused, require_room, scratch_path
from nodewise.engine.checks.deployed.compiled import Compiled
from nodewise.engine.checks.deployed.outcome import Outcome as Outcome
from nodewise.engine.checks.deployed.outcome import identical
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.folder import DiskFolder
from nodewise.engine.formats.onnx_branches import Branch, Branches
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.formats.onnx_scopes import rename_shadowing_tensors
from nodewise.engine.formats.onnx_weights import Place, load_weights
from nodewise.engine.ir.graph import Graph, HostArray, Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import is_numbers
from nodewise.engine.ops.traits import draws, is_product, only_copies
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.pairs.doubts import partly_open, unproven
from nodewise.engine.pairs.faults import faults_of
from nodewise.engine.pairs.inlining import inlined
from nodewise.engine.pairs.pair import Match, Pair
from nodewise.engine.pairs.pins import match_pair
from nodewise.engine.runtimes.protocol import Arithmetic, Crash, Runtime, Saving, Session
from nodewise.engine.runtimes.segments import HEAVY_BYTES, Segment, weight_bytes
from nodewise.engine.runtimes.trace import Trace, Tracer

Written = Callable[[], Trace]  # Gives the trace of the model as written, which may still be under way.


def _unseeded(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = nested_nodes(node for holder in (proto.graph, *proto.functions) for node in holder.node)
    standard = (node for node in nodes if node.domain in ("", "ai.onnx"))
    random = (node for node in standard if draws(Node(node.name, node.op_type, tuple(node.input), ())))
    return [node for node in random if all(attribute.name != "seed" for attribute in node.attribute)]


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
    runtime: Runtime
    deployment: Deployment
    once: bool = False  # There is only one sample, so a session's memory is given back as soon as it has run.
    branches: Branches | None = None  # If it is a merged decoder, the branch that runs is matched in its If's place.
    _tracers: dict[Branch, Tracer] = field(default_factory=dict, init=False)  # Of the optimised graph's branches.
    _unused: list[Session] = field(default_factory=list, init=False)  # The session that saved the graph, until it runs.
    _session: Session | None = field(default=None, init=False)

    @cached_property
    def _optimised(self) -> tuple[Tracer, Branches, object]:
        """The tracer of the graph that onnxruntime really runs, its branches, and the owner of its weights' file."""
        weights, title = weight_bytes(self.graph), "The graph that onnxruntime saved"
        require_room(weights)  # Otherwise a full disk would look like a crash.
        saving = Saving(scratch_path(), scratch_path(), to_run=weights <= HEAVY_BYTES)
        try:
            self._unused = [self.runtime.open_as_deployed(self.model, self.deployment, saving)][: saving.to_run]
            proto = onnx.load(saving.model, "protobuf", load_external_data=False)
        finally:
            saving.model.unlink()
            owner = remove_when_unused(saving.weights)
        place = Place(DiskFolder(title, saving.model.parent), saving.model.name)
        owners = owner, load_weights(proto, title, place)
        rename_shadowing_tensors(proto.graph)
        graph = read_graph(proto, title)
        return self._tracer_of(proto, graph), Branches(proto, graph), owners

    def _tracer_of(self, proto: onnx.ModelProto, graph: Graph) -> Tracer:
        return Tracer(proto, graph, self.device, self.runtime, self.deployment, self.once)

    def _sides(self, feeds: Mapping[str, HostArray]) -> tuple[Branch | None, Tracer]:
        """The written branch that these feeds take, if both graphs are opened, and the optimised side's tracer."""
        tracer, branches, _ = self._optimised
        ours, theirs = self.branches and self.branches.taken(feeds), branches.taken(feeds)
        if not (ours and theirs) or any(map(draws, ours.graph.nodes)):  # A third session would draw anew.
            return None, tracer
        return ours, self._tracers.setdefault(theirs, self._tracer_of(theirs.proto, theirs.graph))

    @cached_property
    def _compiled(self) -> Compiled | None:
        """None if the runtime shows the graph that it runs."""
        arithmetic = self.runtime.arithmetic(self.deployment)
        if not arithmetic.compiles:
            with contextlib.suppress(Crash):  # It may be only the saving that fails.
                if self._optimised:
                    return None
            arithmetic = Arithmetic(compiles=True, precision="tf32" if arithmetic.product_unit else "float32")
        return Compiled(self.model, self.graph, self.device, self.runtime, self.deployment, arithmetic)

    def _outputs(self, fed: Mapping[str, HostArray], keep: bool) -> dict[str, HostValue]:
        """Random nodes draw as in the trace only if the two sessions have run equally often.

        So the caller is to `keep` this session exactly when the tracer keeps its own.
        """
        session, self._session = self._session if keep else None, None
        session = session or (self._unused or [self.runtime.open_as_deployed(self.model, self.deployment)]).pop()
        outputs = session.run(fed)
        self._session = session if keep else None
        return outputs if keep else copy.deepcopy(outputs)  # They would keep the session's memory.

    def check(self, feeds: Mapping[str, HostArray], written: Trace, wrong: frozenset[str]) -> Outcome:
        """`wrong` names the nodes that onnxruntime miscomputes as they are written."""
        return self.run(feeds, wrong)(lambda: written)

    def run(self, feeds: Mapping[str, HostArray], wrong: frozenset[str] = frozenset()) -> Callable[[Written], Outcome]:
        """Run the model as the user would. The function that is returned does the rest of the check."""
        if not self.runtime.is_live:  # A trace is of the one run that there was.
            return lambda _: Outcome()
        try:
            if compiled := self._compiled:
                judge = compiled.run(feeds, wrong)
                return lambda _: judge()
            _, tracer = self._sides(feeds)
            wanted = {port.name for port in tracer.graph.inputs}
            fed = {name: array for name, array in feeds.items() if name in wanted}
            # The saved graph does not always load again. The outputs are then all that can be seen.
            segments = []
            with contextlib.suppress(Crash):
                segments = tracer.plan(fed)
            outputs = self._outputs(fed, keep=len(segments) <= 1 and not self.once)
        except Crash as crash:
            crashed = Outcome(crash)
            return lambda _: crashed
        return partial(self._judge, feeds, fed, segments, outputs, wrong)

    def _judge(
        self,
        feeds: Mapping[str, HostArray],
        fed: Mapping[str, HostArray],
        segments: list[Segment],
        outputs: Mapping[str, HostValue],
        wrong: frozenset[str],
        written: Written,
    ) -> Outcome:
        (branch, tracer), graph = self._sides(feeds), self.graph
        if branch:
            graph, wrong = branch.graph, branch.inside(wrong)
            written = cache(partial(Tracer(branch.proto, graph, self.device, self.runtime, once=True).trace, feeds))
        optimised = tracer.graph
        providers: dict[str, str | None] = {node.name: self.runtime.provider for node in optimised.nodes}
        traced = outputs_only = Trace(self.device, {**optimised.constants, **fed}, providers)
        with contextlib.suppress(Crash):
            traced = tracer.trace(fed, segments) if segments else outputs_only
        providers |= traced.providers
        # The trace gives the deployed outputs bit for bit, as a rule. Where it does not, it is these that count.
        doubted = [name for name, value in outputs.items() if not identical(traced.on_host(name), value)]

        arithmetic = self.runtime.arithmetic(self.deployment)
        unproved = [name for node in optimised.nodes if _may_differ(node, traced, arithmetic) for name in node.writes]

        def judged(trace: Trace, shown: Mapping[str, HostValue], doubted: Collection[str]) -> Outcome:
            # With no inner tensor to go on from, a node that the optimiser left alone has to be computed too.
            doubted = optimised.producers.keys() if trace is outputs_only else {*doubted, *unproved}
            derived = Derived(optimised, replace(trace, arrays={**trace.arrays, **shown}), fed, doubted)
            inputs, ends = {name: Match(name, "name") for name in fed}, {name: name for name in self.graph.outputs}
            original = inlined(graph, {node.op for node in optimised.nodes})
            pair = Pair(
                self.device,
                original,
                feeds,
                derived,
                inputs,
                ends,
                False,
                arithmetic.product_unit,
                wrong,
                lambda name: written().tensor(name),
            )
            matching = match_pair(pair)
            return Outcome(
                None,
                faults_of(matching),
                unproven(matching),
                partly_open(matching),
                trace is outputs_only,
                outputs,
                len(self._optimised[0].graph.nodes),
            )

        if arithmetic.repeatable or not doubted or traced is outputs_only:
            return judged(traced, outputs, doubted)
        # Two runs can differ from the first layer on. The trace is then judged by itself, and the deployed outputs by
        # the tolerance of the whole model. Where that is too wide to tell, the trace carries the proof.
        inner = judged(traced, {}, ())
        return inner if inner.faults else replace(inner, faults=judged(outputs_only, outputs, doubted).faults)


def _may_differ(node: Node, trace: Trace, arithmetic: Arithmetic) -> bool:
    """Under another arithmetic, a node that the optimiser left alone has still not been checked."""
    if arithmetic.as_written:
        return False
    if is_product(node) or arithmetic.only_products_differ:
        return is_product(node)
    made = (trace.arrays[name] for name in node.writes if name in trace.arrays)
    return not (only_copies(node) or draws(node)) and any(is_numbers(a) and is_float(a.dtype) for a in made)
