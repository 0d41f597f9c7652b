"""onnxruntime runs the model as written, and hands over every tensor."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx
from onnx import helper

from engine.bodies import Body
from engine.device import CPU, Device, HostValue, Tensor
from engine.graph import Graph, HostArray, Node
from engine.verify.handover import run_session
from engine.verify.session import crashes, open_as_written
from engine.verify.standalone import model_of_body


@dataclass(frozen=True)
class Trace:
    device: Device
    arrays: Mapping[str, HostArray]  # Constants and inputs too.
    providers: Mapping[str, str | None]  # By node name.
    # A second run of a float16 model, in which each node read exactly the tensors that are shown. See _with_barriers.
    rounded: "Trace | None" = None
    tracer: "Tracer | None" = None  # It can also trace the bodies inside the model's nodes.

    def tensor(self, name: str) -> Tensor | None:
        return self.device.upload(self.arrays[name]) if name in self.arrays else None


def _with_barriers(proto: onnx.ModelProto, narrow: Collection[str]) -> onnx.ModelProto:
    """Make every consumer of these tensors read them in their own type.

    The CPU provider computes chains of float16 nodes in float32, and hands over a rounded copy of what the next node
    really reads. It cannot skip the rounding across an Identity whose result is an output.
    """
    fenced = onnx.ModelProto()
    fenced.CopyFrom(proto)
    for node in list(fenced.graph.node):
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = before = f"{name} (before rounding)"
                fenced.graph.node.append(helper.make_node("Identity", [before], [name], name=before))
    return fenced


class Tracer:
    """Opens onnxruntime's sessions on first use, and keeps them for further samples."""

    def __init__(self, proto: onnx.ModelProto, graph: Graph, device: Device) -> None:
        self._proto, self._graph, self._device = proto, graph, device
        self._inner: dict[tuple[Node, Body], Tracer] = {}

    def trace(self, sample: Mapping[str, HostArray]) -> Trace:
        with crashes():
            plain, *fenced = (self._run(session, sample) for session in self._sessions)
        return replace(plain, rounded=fenced[0]) if fenced else plain

    def trace_body(self, node: Node, body: Body, values: Mapping[str, HostValue], sources: Mapping[str, str]) -> Trace:
        """Run one of a node's bodies as a model. `sources` names the tensors of this model among its `values`."""
        if not body.graph.nodes:
            return Trace(self._device, {**body.graph.constants, **values}, {})
        if (node, body) not in self._inner:
            # Weights stay weights, since onnxruntime has other kernels for them.
            weights = {name: values[name] for name, source in sources.items() if self._is_weight(source)}
            types = {name: self._types.get(sources.get(name, "")) for name in values if name not in weights}
            proto, graph = model_of_body(self._proto, body, values, weights, types)
            self._inner[node, body] = Tracer(proto, graph, self._device)
        inner = self._inner[node, body]
        return inner.trace({port.name: values[port.name] for port in inner._graph.inputs})

    def _is_weight(self, name: str) -> bool:
        if name in self._graph.producers:
            return self._graph.producers[name].op == "Constant"
        return all(port.name != name for port in self._graph.inputs)

    @cached_property
    def _types(self) -> dict[str, str]:
        session = self._sessions[0]
        return {value.name: value.type for value in (*session.get_inputs(), *session.get_outputs())}

    def _run(self, session: Any, sample: Mapping[str, HostArray]) -> Trace:
        traced = run_session(session, sample)
        return Trace(self._device, {**self._graph.constants, **sample, **traced}, self._providers, tracer=self)

    @cached_property
    def _sessions(self) -> list[Any]:
        inner = [name for name in self._graph.producers if name not in self._graph.outputs]
        additions = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in inner]))
        # Serialised messages merge when they are joined, which spares a copy of the weights.
        sessions = [self._create(self._proto.SerializeToString() + additions.SerializeToString())]
        if narrow := {output.name for output in sessions[0].get_outputs() if output.type == "tensor(float16)"}:
            fenced = _with_barriers(self._proto, narrow)
            sessions.append(self._create(fenced.SerializeToString() + additions.SerializeToString()))
        return sessions

    def _create(self, model: bytes) -> Any:
        return open_as_written(model, self._device)

    @cached_property
    def _providers(self) -> dict[str, str | None]:
        assigned = {
            node.name: part.ep_name
            for part in self._sessions[0].get_provider_graph_assignment_info()
            for node in part.get_nodes()
        }
        # A node that onnxruntime turned into a weight, or expanded into a function's body, is assigned to nobody.
        default = CPU.provider if self._device.provider == CPU.provider else None
        return {node.name: assigned.get(node.name, default) for node in self._graph.nodes}
