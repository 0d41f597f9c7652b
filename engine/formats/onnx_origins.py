"""Where each node of a PyTorch export came from, as far as the exporter has written it down."""

import ast
import contextlib
import re
from collections.abc import Container
from dataclasses import dataclass

import onnx

from nodewise.engine.formats.module_recording import Line
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.report.schema import CodeSource

SCOPES, STACK_TRACE = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
FRAME = re.compile(r'^ *File "(.+)", line ([0-9]{1,9})\b', re.MULTILINE)
PYTORCHS_OWN = re.compile(r"-packages[/\\]torch[/\\]|^<eval_with_key>")
CALLED_AGAIN = re.compile(r"_[0-9]+$")


@dataclass(frozen=True)
class Origin:
    modules: tuple[str, ...]  # Their paths, from the outermost. The root is not among them.
    lines: tuple[Line, ...] = ()  # Of the user's code, from the innermost.

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""

    @property
    def source(self) -> CodeSource:
        return CodeSource(self.module, *(self.lines[0] if self.lines else ()))


def modules_in_name(node_name: str, known: Container[str] = ()) -> list[str]:
    """The TorchScript exporter writes `/layer3/layer3.0/relu_1/Relu`.

    A numbered child repeats its parent's name. A second call of a `known` module gets a suffix.
    """
    paths, last = [""], ""
    for scope in node_name.split("/")[1:-1]:
        own = scope.removeprefix(f"{last}.") if last else scope
        path = f"{paths[-1]}.{own}".lstrip(".")
        paths.append(once if (once := CALLED_AGAIN.sub("", path)) in known and path not in known else path)
        last = scope if paths[-1] == path else CALLED_AGAIN.sub("", scope)
    return paths[1:]


def _from_metadata(node: onnx.NodeProto) -> Origin | None:
    entries = {entry.key: entry.value for entry in node.metadata_props if isinstance(entry.value, str)}
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        *scopes, _ = ast.literal_eval(entries[SCOPES])  # The last is the operation's own name.
        frames = reversed(FRAME.findall(entries.get(STACK_TRACE, "")))
        lines = tuple((file, int(line)) for file, line in frames if not PYTORCHS_OWN.search(file))
        return Origin(tuple(scope for scope in scopes if scope and isinstance(scope, str)), lines)
    return None


def origins_of(proto: onnx.ModelProto, graph: Graph) -> dict[Node, Origin]:
    written = {name: node for node in proto.graph.node if node.metadata_props for name in node.output}
    is_scoped = proto.producer_name == "pytorch" or any(name.startswith("onnx::") for name in graph.constants)
    origins: dict[Node, Origin] = {}
    known = {name.rpartition(".")[0] for name in graph.constants}  # A weight is named after its module.
    for node in graph.nodes:
        if node.writes and node.writes[0] in written and (origin := _from_metadata(written[node.writes[0]])):
            origins[node] = origin
        elif node.name.startswith("/") and (is_scoped or node.writes[:1] == (f"{node.name}_output_0",)):
            origins[node] = Origin(tuple(modules_in_name(node.name, known)))
            known.update(origins[node].modules)
    return origins
