"""A model that is marked with a newer opset or IR version than onnxruntime accepts."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import onnx
import onnxruntime
from onnx import defs, helper

from nodewise.engine.errors import Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_file import read_graph
from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.report.remarks import remark
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER, OnnxSession, session_options
from nodewise.engine.runtimes.protocol import Crash

VERSION = onnxruntime.__version__
NEWEST = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}
# Every onnxruntime that nodewise runs with accepts these.
SAFE, SAFE_IR = {"": 21, "ai.onnx.ml": 3}, 10


class TooNew(Unsupported):
    code = "opset_too_new"


def as_accepted(model: Model) -> Model:
    """The model marked with versions that onnxruntime accepts, if that leaves its meaning as it is."""
    if model.proto is None:
        return model
    whole = model.proto
    entries = [entry for holder in (whole, *whole.functions) for entry in holder.opset_import]
    if not any(map(_too_new, entries)) and (whole.ir_version <= SAFE_IR or whole.ir_version <= _newest_ir()):
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(whole)
    for nodes, opsets in [(proto.graph.node, proto.opset_import), *((f.node, f.opset_import) for f in proto.functions)]:
        for entry in filter(_too_new, opsets):
            remark(_lower(entry, nodes, model.name))
    if proto.ir_version > _newest_ir():
        marked = (
            f"{model.name} has IR version {proto.ir_version}, and onnxruntime {VERSION} accepts up to {_newest_ir()}"
        )
        if proto.ir_version > onnx.IR_VERSION:
            raise TooNew(f"{marked}. Export it with that version.")
        remark(f"{marked}. It was checked with that version, which it needs for onnxruntime to load it.")
        proto.ir_version = _newest_ir()
    return replace(model, proto=proto, graph=read_graph(proto, model.name))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _too_new(entry: onnx.OperatorSetIdProto) -> bool:
    domain = _domain(entry.domain)
    return domain in SAFE and entry.version > SAFE[domain] and entry.version > _newest_opset(domain)


def _lower(entry: onnx.OperatorSetIdProto, nodes: Iterable[onnx.NodeProto], file_name: str) -> str:
    domain, given = _domain(entry.domain), entry.version
    accepted = _newest_opset(domain)
    marked = f"{file_name} has {domain or 'ONNX'} opset {given}, and onnxruntime {VERSION} accepts up to {accepted}"
    if given > NEWEST[domain]:
        raise TooNew(f"{marked}. nodewise does not know what changed after {NEWEST[domain]}. Export it at {accepted}.")
    used = {node.op_type for node in nested_nodes(nodes) if _domain(node.domain) == domain}
    known = (defs.get_schema(op, given, domain) for op in sorted(used) if defs.has(op, given, domain))
    if changed := [schema.name for schema in known if schema.since_version > accepted]:
        raise TooNew(f"{marked}. It uses {', '.join(changed)}, changed since then. Export it at {accepted}.")
    entry.version = accepted
    return (
        f"{marked}. None of its operators has changed since, so it was checked at {accepted}. "
        "onnxruntime will not load the file until it is marked so."
    )


@cache
def _newest_opset(domain: str) -> int:
    return next((n for n in range(NEWEST[domain], SAFE[domain], -1) if _loads(SAFE | {domain: n})), SAFE[domain])


@cache
def _newest_ir() -> int:
    return next((n for n in range(onnx.IR_VERSION, SAFE_IR, -1) if _loads(SAFE, n)), SAFE_IR)


def _loads(opsets: dict[str, int], ir_version: int = SAFE_IR) -> bool:
    """onnxruntime does not publish what it accepts, so it is tried on a graph with no node."""
    value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    probe = helper.make_model(helper.make_graph([], "probe", [value], [value]), opset_imports=imports)
    probe.ir_version = ir_version
    try:
        OnnxSession(probe, session_options("none", {}), CPU_PROVIDER, {})
    except Crash:
        return False
    return True
