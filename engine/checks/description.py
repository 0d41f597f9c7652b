"""A node's tensors and attributes, in the few words that the report has room for."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.formats.onnx_origins import Origin
from nodewise.engine.ir.bodies import Body
from nodewise.engine.ir.graph import Node, describe
from nodewise.engine.report.schema import NodeReport, Report, TensorReport

MAX_ITEMS, MAX_CHARACTERS = 12, 200


def types_of(values: Mapping[str, HostValue]) -> dict[str, str]:
    described = cache(describe)  # A model has thousands of tensors, and a few dozen types.
    containers: dict[type, str] = {list: "sequence", dict: "map"}
    return {
        name: described(value.dtype, value.shape) if hasattr(value, "dtype") else containers.get(type(value), "nothing")
        for name, value in values.items()
    }


def node_row(node: Node, judgement: Judgement, types: Mapping[str, str]) -> NodeReport:
    return NodeReport(
        node.name,
        node.op,
        judgement.status,
        judgement.reason,
        local=judgement.error,
        inputs=[TensorReport(name, types.get(name)) for name in node.reads],
        outputs=[TensorReport(name, types.get(name)) for name in node.writes],
        attributes={name: _text(value)[:MAX_CHARACTERS] for name, value in node.attributes.items()},
    )


def _text(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _text(value.tolist()) if 0 < value.size <= MAX_ITEMS else describe(value.dtype, value.shape)
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - MAX_ITEMS} more"] if len(value) > MAX_ITEMS else []
        return f"[{', '.join([*map(_text, value[:MAX_ITEMS]), *more])}]"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Body):
        return f"a graph of {len(value.graph.nodes)} nodes"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def with_sources(report: Report, origins: Mapping[Node, Origin]) -> Report:
    """A finding comes from where its first node does, unless it knows better."""
    sources = {node.name: origin.source for node, origin in origins.items()}
    return replace(
        report,
        nodes=[replace(row, source=sources.get(row.name)) for row in report.nodes] if sources else report.nodes,
        findings=[
            replace(finding, source=finding.source or next(filter(None, map(sources.get, finding.nodes)), None))
            for finding in report.findings
        ],
    )
