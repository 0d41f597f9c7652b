"""One repair, from a failing check to a model that passes it."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nodewise.engine.arrays.device import Device, choose_device
from nodewise.engine.check import check
from nodewise.engine.errors import InputError
from nodewise.engine.formats.onnx_branches import Branches
from nodewise.engine.formats.tensors import holds_test_data
from nodewise.engine.models.loading import load_model
from nodewise.engine.repair.bench import Bench, State
from nodewise.engine.repair.mending import Mending
from nodewise.engine.repair.saving import deliver, has_external_data
from nodewise.engine.report.health import Distrust
from nodewise.engine.report.remarks import collected_remarks
from nodewise.engine.report.repair import Edit, Repair
from nodewise.engine.report.schema import Report
from nodewise.engine.request import PREPROCESSOR, Request
from nodewise.engine.runtimes.choosing import runtime_for
from nodewise.engine.runtimes.protocol import Runtime

ELSEWHERE = "On generated inputs of other sizes"


def fix(
    request: Request,
    before: Report,
    output: Path,
    *,
    device: Device | None = None,
    runtime: Runtime | None = None,
    distrusted: Sequence[Distrust] = (),
    held: Callable[[Report], Report] = lambda report: report,
    announce: Callable[[int], None] = lambda step: None,
    fatal: Collection[int] = (),
) -> Report:
    """`before` is the report on the request, and `held` holds one to the baseline. Gives the report on what is written.

    Each step is announced by its number. If the runtime brings the process down in one, the caller starts again and
    lists it as `fatal`.
    """
    if request.trace:
        raise InputError("wrong_options", "A repair has to run its candidates, so it cannot go by a trace.")
    model = load_model(request.model)
    if model.proto is None:
        advice = "Write it as ONNX with `nodewise convert`, and fix that file with --against."
        raise InputError("wrong_options", f"{model.name} is a CNTK model, and only ONNX can be edited. {advice}")
    if not (request.inputs or request.options.shapes or request.against) and holds_test_data(request.model):
        request = replace(request, inputs=(request.model,))  # A candidate does not lie beside it.
    is_external = has_external_data(request, output)
    device = (device or choose_device(request.options.device)).within(request.options.memory)
    runtime = runtime or runtime_for(request.options.target, request.options.deployment, device)

    def checked(asked: Request) -> Report:
        report = check(asked, device=device, runtime=runtime, distrusted=distrusted).report
        return held(report) if asked.baseline else report

    with tempfile.TemporaryDirectory(prefix="nodewise-") as scratch, collected_remarks(), model.unchanged():
        path = Path(scratch, output.name)
        if model.preprocessor is not None:  # A candidate is to get its images as the model does.
            path.with_name(PREPROCESSOR).write_bytes(model.preprocessor)
        bench = Bench(request, model, before, path, is_external, device, runtime, checked, announce, fatal)
        mending = Mending(bench, State(model.proto, before), request.model)
        mending.run()
        report, steps, written = mending.state.report, mending.steps, []
        costs = [bench.cost(proto) for proto in (model.proto, *(step.proto for step in steps)) if steps]
        if not steps and report.verdict == "pass":  # What is written is checked, even if it is only a copy.
            report = checked(replace(request, model=bench.saved(model.proto)))
        if steps or report.verdict == "pass":
            written = deliver(bench.saved(mending.state.proto).path, output)
    edits = [Edit(f"{step.description}.", step.nodes, *costs[n : n + 2]) for n, step in enumerate(steps)]
    search = next((step.search for step in reversed(steps) if step.search), None)
    if report.verdict == "pass" and (unproven := mending.unproven):
        report = replace(report, verdict="incomplete", summary=unproven[0].message, coverage=unproven + report.coverage)
    if faults := [replace(f, message=f"{ELSEWHERE}: {f.message}") for f in mending.faults_elsewhere]:
        summary = report.summary if report.verdict == "fail" else f"{ELSEWHERE}, a fault of the runtime remains."
        report = replace(report, verdict="fail", summary=summary, findings=faults + report.findings)
    if report.verdict == "fail" and request.against and Branches(model.proto, model.graph).choice:
        why = "Nothing is restored inside a merged decoder's branches. Repair the two models that it was merged from."
        report = replace(report, remarks=[*report.remarks, why])
    return replace(report, repair=Repair(model.name, written, edits, list(_proofs(mending)), search))


def _proofs(mending: Mending) -> Iterator[str]:
    if mending.proof and not mending.unproven:
        some = "" if all(step.is_exact for step in mending.steps) else ", but for the edits that add precision"
        yield f"Region by region, it computes what {mending.bench.model.name} does{some}."
        yield from filter(None, [mending.other_sizes])
    yield from filter(None, [mending.other_shapes])
    if any(step.only_widens for step in mending.steps):
        yield "The wider types leave its float64 run as it was."
