"""CNTK tensors that the converted model does not hold, such as the gates inside a loop."""

from collections.abc import Collection

from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.recorded.spread import measure_tolerances
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.remarks import remark


def unconverted_tensors(
    subject: Subject, seen: Observation, uids: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, Array]]:
    """Those of these tensors that have no ONNX partner, from the engine's run of the CNTK graph, and their spread."""
    absent = set(uids) - set(subject.conversion.targets) if subject.conversion else set()
    if not absent:
        return {}, {}
    remark(
        f"The converted model does not hold {len(absent)} of the recorded tensors, "
        "so those were compared with the engine's run of the CNTK graph."
    )
    graph, trace = subject.model.graph, seen.trace
    steps = ideal_run(trace.device, graph, seen.sample, trace.tensor)
    tensors = {uid: tensor for _, made in steps for uid, tensor in made.items() if uid in absent}
    return tensors, measure_tolerances(graph, seen.sample, trace, absent)
