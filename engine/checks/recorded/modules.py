"""Recordings that are keyed by PyTorch's modules. Its exporter names a node after them: `/layer3/layer3.0/bn2/Op`."""

from collections.abc import Mapping

from nodewise.engine.ir.graph import Graph, HostArray
from nodewise.engine.ops.traits import is_product


def _modules(node_name: str) -> list[str]:
    """From the outermost. A numbered child repeats its parent's name, as in `layer3/layer3.0`."""
    paths, last = [""], ""
    for scope in node_name.split("/")[1:-1]:
        own = scope.removeprefix(f"{last}.") if last else scope
        paths.append(f"{paths[-1]}.{own}".lstrip("."))
        last = scope
    return paths[1:]


def module_results(graph: Graph, recorded: Mapping[str, HostArray]) -> dict[str, str]:
    """The tensor that each key stands for, where the nodes' names tell.

    A module with no node of its own, recorded right after a product and in its shape, was folded into that.
    """
    ends = {module: node for node in graph.nodes if node.writes for module in _modules(node.name)}
    results: dict[str, str] = {}
    for before, key in zip(["", *recorded], recorded, strict=False):
        if key in ends:
            results[key] = ends[key].writes[0]
        elif before in ends and is_product(ends[before]) and recorded[before].shape == recorded[key].shape:
            results[key] = results.pop(before)
    return results
