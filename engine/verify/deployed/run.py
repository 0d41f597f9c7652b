"""One deployment of a model, checked on one sample after another."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from engine.deployment import Deployment
from engine.device import CPU, Device, Tensor
from engine.formats.onnx_file import read_graph
from engine.graph import Graph, HostArray, Node
from engine.verify.handover import run_session
from engine.verify.pairs.derived import TF32_UNIT, Derived, is_product
from engine.verify.pairs.faults import Fault, faults_of, match_pair
from engine.verify.pairs.matching import Match, Pair
from engine.verify.pairs.replay import EXACT, Loss
from engine.verify.pairs.twins import same_values
from engine.verify.session import Crash, crashes, open_as_deployed
from engine.verify.trace import Trace, Tracer

RANDOM = ("Random", "Bernoulli", "Multinomial")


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


def seeded(proto: onnx.ModelProto) -> bytes:
    """Two sessions draw alike, run for run, if every random node has a seed."""
    places = [
        place
        for place, node in enumerate(proto.graph.node)
        if node.op_type.startswith(RANDOM) and all(attribute.name != "seed" for attribute in node.attribute)
    ]
    if places:
        proto, original = onnx.ModelProto(), proto
        proto.CopyFrom(original)
    for place in places:
        proto.graph.node[place].attribute.append(onnx.helper.make_attribute("seed", float(place + 1)))
    return bytes(proto.SerializeToString())


@dataclass(frozen=True)
class Deployed:
    model: bytes
    graph: Graph
    device: Device
    deployment: Deployment

    @cached_property
    def _opened(self) -> tuple[Any, Graph, Tracer]:
        with tempfile.TemporaryDirectory(prefix="nodewise-") as folder, crashes():
            session = open_as_deployed(self.model, self.device, self.deployment, saved := Path(folder) / "model.onnx")
            proto = onnx.load(saved)
        graph = read_graph(proto, "The graph that onnxruntime saved")
        return session, graph, Tracer(proto, graph, self.device)

    def _allowance(self, derived: Derived, theirs: list[Node], ours: list[Node], want: Tensor) -> Loss:
        # This kernel's accuracy level, which onnxruntime documents, has it quantise its input too.
        if loss := derived.quantisation(node for node in theirs if node.op == "MatMulNBits"):
            return Loss(step=loss.step)
        tf32 = self.device.provider != CPU.provider and self.deployment.provider_options.get("use_tf32") != "0"
        return Loss(unit=TF32_UNIT) if tf32 and any(map(is_product, theirs)) else EXACT

    def check(self, feeds: Mapping[str, HostArray], distrusted: Collection[Node] = ()) -> Outcome:
        try:
            session, optimised, tracer = self._opened
            wanted = {port.name for port in optimised.inputs}
            fed = {name: array for name, array in feeds.items() if name in wanted}
            with crashes():
                outputs = run_session(session, fed)
        except Crash as crash:
            return Outcome(crash)
        try:
            traced = tracer.trace(fed)
        except Crash:  # The saved graph does not always load again. The outputs are then all that can be seen.
            traced = Trace(self.device, {**optimised.constants, **fed}, {})
        # The trace gives the deployed outputs bit for bit, as a rule. Where it does not, it is these that count.
        doubted = [name for name, value in outputs.items() if not _identical(traced.arrays.get(name), value)]
        derived = Derived(optimised, replace(traced, arrays={**traced.arrays, **outputs}), fed, doubted)
        inputs = {name: Match(name, "name") for name in fed}
        ends = {name: name for name in self.graph.outputs}
        matching = match_pair(
            Pair(self.device, self.graph, feeds, derived, inputs, ends, self._allowance, False, distrusted)
        )
        unjudged = [name for name in ends if name in matching.matches and matching.matches[name].unjudged]
        return Outcome(None, faults_of(matching), unjudged, matching.unproven(), outputs, len(optimised.nodes))


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return same_values(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_identical, a, b))
    return type(a) is type(b) and bool(a == b)
