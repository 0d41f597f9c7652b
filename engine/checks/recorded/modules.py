"""Recordings that are keyed by PyTorch's modules, after which its older exporter names the nodes."""

from collections.abc import Mapping

from nodewise.engine.formats.onnx_origins import modules_in_name
from nodewise.engine.ir.graph import Graph, HostArray
from nodewise.engine.ops.traits import is_product


def module_results(graph: Graph, recorded: Mapping[str, HostArray]) -> dict[str, str]:
    """The tensor that each key stands for, where the nodes' names tell.

    A module with no node of its own, recorded right after a product and in its shape, was folded into that.
    """
    ends = {module: node for node in graph.nodes if node.writes for module in modules_in_name(node.name)}
    results: dict[str, str] = {}
    for before, key in zip(["", *recorded], recorded, strict=False):
        if key in ends:
            results[key] = ends[key].writes[0]
        elif before in ends and is_product(ends[before]) and recorded[before].shape == recorded[key].shape:
            results[key] = results.pop(before)
    return results
