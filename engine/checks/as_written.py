"""What one observation shows of the model as it is written."""

import platform
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nodewise.engine.checks.description import node_row, types_of
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.regions.blame import ByRegion
from nodewise.engine.ir.graph import Node, Sample
from nodewise.engine.ops.traits import CODES, is_product, operator_of
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, FaultCase, Requirement
from nodewise.engine.report.schema import Limit, OutputReport
from nodewise.engine.report.wording import title
from nodewise.engine.runtimes.trace import Trace

ANOTHER_WAY = "Express that node another way, or try another release or provider of onnxruntime."
BY_REGIONS = "Tensors are missing here, so these nodes were judged together, by the next tensor that is there."
FOLDED = "The provider crashes with no optimiser, so the model as written was run with the basic optimisations."
MISCOPIED = (
    "Only this check asks for that copy. The nodes that read the tensor are right, so the model is not affected."
)
SATURATION = (
    "The likely cause is saturation: on x86 processors without VNNI, onnxruntime adds pairs of 8-bit products in 16 "
    "bits. Quantise with reduce_range=True, or with unsigned weights."
)


def _may_saturate(node: Node, trace: Trace) -> bool:
    """Two products of an unsigned and a signed byte exceed 16 bits only if the signed ones exceed 7."""
    places = CODES.get(operator_of(node), ())[:2]
    codes = [trace.on_host(node.inputs[place]) for place in places if is_product(node)]
    is_x86 = platform.machine().lower() in ("x86_64", "amd64") and trace.ran_on(node, "CPU")
    return is_x86 and bool(codes) and codes[-1].dtype == np.int8 and abs(codes[-1].astype(int)).max(initial=0) > 64


def _in_a_region(found: ByRegion, feeds: Sample) -> Diagnosis:
    nodes = found.suspects
    headline = f"onnxruntime computes one of {len(nodes)} nodes wrongly, from {title(nodes[0])} to {title(nodes[-1])}"
    explanation = f'In "{found.tensor}", {found.detail}. The tensors between those nodes would tell which it is.'
    return Diagnosis(
        "kernel", "error", tuple(node.name for node in nodes), headline, explanation, case=FaultCase(feeds)
    )


def as_written(seen: Observation, feeds: Sample) -> Iterator[Evidence]:
    types = types_of(seen.trace.arrays)
    # The float64 run took an unchecked node's result from onnxruntime, so their agreement means nothing.
    borrowed = {name for node, found in seen.judgements.items() if found.status == "unchecked" for name in node.writes}
    drifts = {name: departure.drift for name, departure in seen.departures.items() if name not in borrowed}
    for node, judgement in seen.judgements.items():
        yield replace(
            node_row(node, judgement, types),
            provider=seen.trace.providers.get(node.name),
            drift=min(filter(None, map(drifts.get, node.writes)), key=lambda drift: drift.snr_db, default=None),
            profile=seen.profiles.get(node),
        )
        about = Requirement("kernel", node.name, (node.name,))
        yield Claim(about, judgement.reason if judgement.status == "unchecked" else None)
        if isinstance(judgement, ByRegion) and len(judgement.suspects) > 1:
            yield _in_a_region(judgement, feeds)
        elif isinstance(judgement, ByRegion) and judgement.is_miscopied:
            headline = f"onnxruntime hands over a wrong copy of the result of {title(node)}"
            yield Diagnosis("kernel", "note", about.nodes, headline, MISCOPIED)
        elif judgement.status == "wrong":
            headline = f"onnxruntime computes {title(node)} wrongly from its own inputs"
            saturates = not isinstance(judgement, ByRegion) and _may_saturate(node, seen.trace)
            explanation = f"{judgement.reason} {SATURATION if saturates else ANOTHER_WAY}"
            cause = "saturation" if saturates else None
            yield Diagnosis("kernel", "error", about.nodes, headline, explanation, cause=cause, case=FaultCase(feeds))
        elif judgement.status == "random":
            yield Limit(
                "open", [node.name], "It draws at random, so its result was only checked to be a possible draw."
            )
        elif judgement.status == "ambiguous":
            yield Limit("open", [node.name], "The specification allows several answers for some of its elements.")
            headline = (judgement.reason or "").removesuffix(".")
            yield Diagnosis(
                "ambiguous", "note", about.nodes, headline, "Another runtime may give other values.", cause=headline
            )
    if indirect := [
        n.name for n, found in seen.judgements.items() if isinstance(found, ByRegion) and found.status == "ok"
    ]:
        yield Limit("fallback", indirect, BY_REGIONS)
    if seen.trace.is_folded:
        yield Limit("fallback", [], FOLDED)
    yield from (OutputReport(name, drifts.get(name)) for name in seen.graph.outputs)
