"""A model that is marked with a newer opset or IR version than onnxruntime accepts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import onnx
from onnx import defs, helper

from nodewise.engine.errors import Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.report.remarks import remark
from nodewise.engine.runtimes.protocol import Crash

IR = "IR"  # Stands beside the domains, for the IR version.
NEWEST = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version(), IR: onnx.IR_VERSION}
# What every onnxruntime accepts that can be checked, and every one that nodewise itself runs with.
SAFE, SAFE_IF_RECENT = {"": 19, "ai.onnx.ml": 3, IR: 9}, {"": 21, "ai.onnx.ml": 3, IR: 10}


class TooNew(Unsupported):
    code = "opset_too_new"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass(frozen=True)
class Acceptance:
    version: str
    open_session: Callable[[onnx.ModelProto], object]
    is_recent: bool

    def of(self, model: Model) -> Model:
        """The model marked with versions that onnxruntime accepts, if that leaves its meaning as it is."""
        if (whole := model.proto) is None:
            return model
        entries = [entry for holder in (whole, *whole.functions) for entry in holder.opset_import]
        marks = {(IR, whole.ir_version), *((_domain(entry.domain), entry.version) for entry in entries)}
        if not (lower := {mark: taken for mark in marks if (taken := self._accepted(*mark)) < mark[1]}):
            return model
        proto = onnx.ModelProto()
        proto.CopyFrom(whole)
        holders = [(proto.graph.node, proto.opset_import), *((f.node, f.opset_import) for f in proto.functions)]
        for nodes, opsets in holders:
            for entry in opsets:
                if accepted := lower.get((_domain(entry.domain), entry.version)):
                    remark(self._lower(entry, accepted, nodes, model.name))
        if accepted := lower.get((IR, given := proto.ir_version)):
            marked = f"{model.name} has IR version {given}, and onnxruntime {self.version} accepts up to {accepted}"
            if given > NEWEST[IR]:
                raise TooNew(f"{marked}. Export it with that version.")
            remark(f"{marked}. It was checked with that version, which it needs for onnxruntime to load it.")
            proto.ir_version = accepted
        return replace(model, proto=proto, graph=read_graph(proto, model.name))

    def _lower(
        self, entry: onnx.OperatorSetIdProto, accepted: int, nodes: Iterable[onnx.NodeProto], file_name: str
    ) -> str:
        domain, given = _domain(entry.domain), entry.version
        marked = (
            f"{file_name} has {domain or 'ONNX'} opset {given}, and onnxruntime {self.version} accepts up to {accepted}"
        )
        if given > (newest := NEWEST[domain]):
            raise TooNew(f"{marked}. nodewise does not know what changed after {newest}. Export it at {accepted}.")
        used = {node.op_type for node in nested_nodes(nodes) if _domain(node.domain) == domain}
        known = (defs.get_schema(op, given, domain) for op in sorted(used) if defs.has(op, given, domain))
        if changed := [schema.name for schema in known if schema.since_version > accepted]:
            raise TooNew(f"{marked}. It uses {', '.join(changed)}, changed since then. Export it at {accepted}.")
        entry.version = accepted
        return (
            f"{marked}. None of its operators has changed since, so it was checked at {accepted}. "
            "onnxruntime will not load the file until it is marked so."
        )

    def _accepted(self, domain: str, given: int) -> int:
        """The newest version up to the given one."""
        safe = (SAFE_IF_RECENT if self.is_recent else SAFE).get(domain, given)
        if given <= safe:
            return given
        return next((n for n in range(min(given, NEWEST[domain]), safe, -1) if self._loads(SAFE | {domain: n})), safe)

    def _loads(self, versions: dict[str, int]) -> bool:
        """onnxruntime does not publish what it accepts, so it is tried on a graph with no node."""
        value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items() if domain != IR]
        graph = helper.make_graph([], "probe", [value], [value])
        try:
            self.open_session(helper.make_model(graph, opset_imports=imports, ir_version=versions[IR]))
        except Crash:
            return False
        return True
