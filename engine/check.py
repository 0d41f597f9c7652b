"""One verification, from the user's files to the report."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx

from nodewise.engine import __version__
from nodewise.engine.arrays.device import Device, choose_device
from nodewise.engine.checks.findings import summarise, verdict_of, waived
from nodewise.engine.checks.plan import Plan, make_plan, recordings
from nodewise.engine.checks.verification import Verification
from nodewise.engine.errors import Unsupported
from nodewise.engine.formats.model import Model
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import with_outputs
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.remarks import collected_remarks, remark
from nodewise.engine.report.schema import (
    DeploymentReport,
    Environment,
    ModelReport,
    Name,
    NodeReport,
    OutputReport,
    Report,
)
from nodewise.engine.reproduce.bundle import Bundle
from nodewise.engine.request import Options, Request
from nodewise.engine.runtimes.onnxruntime.session import VERSION

Progress = Callable[[int, int], None]  # Nodes checked, and nodes in all.


@dataclass(frozen=True)
class Outcome:
    report: Report
    converted: onnx.ModelProto | None = None
    bundle: Bundle | None = None


def check(
    request: Request,
    progress: Progress = lambda done, total: None,
    device: Device | None = None,
    after_death: str | None = None,
) -> Outcome:
    """`after_death` says how a process ended that ran this check before ("was ended by SIGSEGV").

    The check is then not repeated. If onnxruntime is to blame the report names the node, and otherwise Died is raised.
    """
    options = request.options
    device = (device or choose_device(options.device)).within(options.memory)
    model = with_outputs(load_model(request.model), options.outputs)
    with collected_remarks() as remarks, model.unchanged():
        remark(*model.graph.remarks)
        plan = make_plan(model, request, device)
        with plan.feeding.original.unchanged() if plan.feeding else contextlib.nullcontext():
            outcome = _carry_out(plan, options, device, progress, after_death)
    return replace(outcome, report=replace(outcome.report, remarks=remarks))


def _carry_out(plan: Plan, options: Options, device: Device, progress: Progress, after_death: str | None) -> Outcome:
    model = plan.model
    try:
        subject = Subject.of(model, options.opset)
    except Unsupported as error:
        return Outcome(_unconverted(model, device, str(error)))
    remark(*subject.conversion.remarks if subject.conversion else ())
    verification = Verification(subject, plan, options, device)
    done, total = itertools.count(1), len(subject.graph.nodes) * len(plan.trials)
    if after_death:
        verification.explain_death(plan.trials, after_death)
    for trial, recording in () if after_death else zip(plan.trials, recordings(plan), strict=True):
        if not verification.run(trial, recording, lambda: progress(min(next(done), total), total)):
            break
    tally, findings, deployment = (
        verification.tally,
        waived(verification.findings, options.waive),
        options.deployment,
    )
    nodes, original = tally.nodes(), plan.feeding.original if plan.feeding else None
    report = replace(
        _blank(model, device),
        verdict=verdict_of(findings, nodes),
        summary=summarise(findings, nodes, tally.functions_proven, original.name if original else None),
        against=_described(original) if original else None,
        deployment=DeploymentReport(**vars(deployment), nodes=verification.deployed_nodes),
        findings=findings,
        nodes=nodes,
        outputs=tally.outputs(),
        expected=verification.recorded,
        names=verification.names,
    )
    bundle = Bundle(subject, device, deployment, verification.evidence) if verification.evidence else None
    return Outcome(report, subject.conversion.proto if subject.conversion else None, bundle)


def _described(model: Model) -> ModelReport:
    return ModelReport(model.name, model.format, model.sha256)


def _blank(model: Model, device: Device) -> Report:
    environment = Environment(device.engine, device.provider, VERSION, __version__)
    return Report(
        verdict="incomplete",
        summary="",
        model=_described(model),
        environment=environment,
    )


def _unconverted(model: Model, device: Device, why: str) -> Report:
    """With no ONNX model to run, the report lists the CNTK functions themselves."""
    graph = model.graph
    return replace(
        _blank(model, device),
        summary=why,
        nodes=[NodeReport(node.name, node.op, "unchecked", f"Nothing ran. {why}") for node in graph.nodes],
        outputs=[OutputReport(name, None) for name in graph.outputs],
        names=[Name(uid, graph.labels.get(uid), None) for uid in graph.dynamic_ranks],
    )
