"""One check, from the user's files to the report."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx

from nodewise.engine import __version__
from nodewise.engine.arrays.device import Device, choose_device
from nodewise.engine.checks.death import explain_death
from nodewise.engine.checks.decoding.choosing import plan_of
from nodewise.engine.checks.description import node_row, with_sources
from nodewise.engine.checks.gradients.check import GradientCheck
from nodewise.engine.checks.plan import Plan, Trial, make_plan
from nodewise.engine.checks.traced import read_trace, require_traceable
from nodewise.engine.checks.verification import Verification
from nodewise.engine.compare.judgement import Judgement
from nodewise.engine.errors import Unsupported
from nodewise.engine.feeds.fingerprint import fingerprint
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Graph
from nodewise.engine.models.loading import load_model
from nodewise.engine.models.outputs import as_chosen
from nodewise.engine.models.subject import Subject
from nodewise.engine.ops.traits import nodes_inside
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.findings import by_cause
from nodewise.engine.report.health import Distrust
from nodewise.engine.report.ledger import NOT_REACHED, Ledger
from nodewise.engine.report.naming import with_runtime_named
from nodewise.engine.report.remarks import collected_remarks, remark
from nodewise.engine.report.schema import (
    DeploymentReport,
    Environment,
    Limit,
    ModelReport,
    Name,
    NodeReport,
    OutputReport,
    Report,
    RuntimeReport,
)
from nodewise.engine.report.wording import listed
from nodewise.engine.reproduce.bundle import Bundle
from nodewise.engine.request import STEPS, Options, Request
from nodewise.engine.runtimes.choosing import runtime_for
from nodewise.engine.runtimes.protocol import CPU_PROVIDER, Runtime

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
    runtime: Runtime | None = None,
    distrusted: Sequence[Distrust] = (),
) -> Outcome:
    """`device` is where the engine computes, and `runtime` what it judges. Both may be `distrusted` with some models.

    `after_death` says how a process ended that ran this check before ("was ended by SIGSEGV"). The check is then not
    repeated. If onnxruntime is to blame the report names the node, and otherwise Died is raised.
    """
    options = request.options
    device = (device or choose_device(options.device)).within(options.memory)
    model = as_chosen(load_model(request.model), options.outputs, options.no_time_axis and not request.against)
    with collected_remarks() as remarks, model.unchanged():
        remark(*model.graph.remarks)
        if request.trace:
            require_traceable(request, model)
            runtime = read_trace(request, plan := make_plan(model, request, device))
        else:
            runtime = runtime or runtime_for(options.target, options.deployment, device)
            plan = plan_of(runtime.accepted(model), request, device, None if after_death else runtime)
        with plan.feeding.original.unchanged() if plan.feeding else contextlib.nullcontext():
            outcome = _carry_out(plan, request, device, runtime, progress, after_death, distrusted)
    return replace(outcome, report=replace(with_runtime_named(outcome.report, runtime.title), remarks=remarks))


def _carry_out(
    plan: Plan,
    request: Request,
    device: Device,
    runtime: Runtime,
    progress: Progress,
    after_death: str | None,
    distrusted: Sequence[Distrust],
) -> Outcome:
    options, gradients = request.options, GradientCheck.of(plan, request)
    judged = RuntimeReport(runtime.name, runtime.version)
    onnxruntime = runtime.version if runtime.name == "onnxruntime" else ""
    environment = Environment(device.engine, runtime.provider, onnxruntime, __version__, judged)
    blank = Report(verdict="incomplete", summary="", model=_described(plan.model), environment=environment)
    try:
        subject = Subject.of(plan.model, options.opset)
    except Unsupported as error:
        return Outcome(_unconverted(blank, plan.model.graph, str(error)))
    remark(*subject.conversion.remarks if subject.conversion else ())
    operators = {inner.op for node in subject.graph.nodes for inner in (node, *nodes_inside(node))}
    if why := next((found.reason for found in distrusted if not found.operators.isdisjoint(operators)), None):
        return Outcome(_not_run(_before_any_run(blank, subject, plan, options), why))

    verification, ledger = Verification(subject, plan, options, device, runtime), Ledger()
    if after_death:
        ledger.require(0, verification.requirements(plan.trials[0]))
    else:
        _run_trials(verification, plan.trials, len(subject.graph.nodes), ledger, progress)
    if gradients:
        ledger.require(0, [gradients.requirement])
        ledger.enter(0, () if after_death else gradients.evidence(subject, device))
    ledger.enter(0, [*plan.evidence, *verification.coverage.limits(), *_off_the_gpu(device, runtime, options)])
    if after_death:
        samples = (trial.sample for trial in plan.trials)
        ledger.enter(0, [explain_death(subject, samples, runtime, options.deployment, after_death)])

    report = ledger.close(_before_any_run(blank, subject, plan, options), options.waive)
    report = with_sources(report, verification.origins)
    firsts = [first for first, *_ in by_cause(ledger.diagnoses)]
    faults, others = [f for f in firsts if f.case], [f.kind for f in firsts if not f.case and f.severity == "error"]
    bundle = Bundle(subject, device, runtime, options.deployment, faults, others) if faults or others else None
    return Outcome(report, subject.conversion.proto if subject.conversion else None, bundle)


def _run_trials(
    verification: Verification, trials: Sequence[Trial], nodes: int, ledger: Ledger, progress: Progress
) -> None:
    """The later steps of decoding come last, in groups, and one that is in doubt then gets a check of its own."""
    whole, later = ([t for t in trials if (t.delivered is None) == is_whole] for is_whole in (True, False))
    done, total, numbers = itertools.count(1), nodes * len(whole), itertools.count()

    def run(trial: Trial) -> None:
        ledger.require(number := next(numbers), verification.requirements(trial))
        evidence = verification.evidence(trial, lambda: progress(min(next(done), total), total))
        ledger.enter(number, (replace(e, step=trial.step) if isinstance(e, Diagnosis) else e for e in evidence))

    for trial in whole:
        run(trial)
    for _, alike in itertools.groupby(later, lambda trial: trial.is_padded):
        while group := list(itertools.islice(alike, STEPS)):
            ledger.enter(0, verification.together(group, doubted := list[Trial]()))
            for trial in doubted:
                run(trial)


def _off_the_gpu(device: Device, runtime: Runtime, options: Options) -> Iterator[Limit]:
    if device.fallback:
        yield Limit("fallback", [], f"The check ran on the CPU. {device.fallback}")
    if runtime.provider == CPU_PROVIDER and (ignored := list(options.deployment.provider_options)):
        yield Limit("fallback", [], f"The check ran on the CPU, so it says nothing of CUDA with {listed(ignored)}.")


def _not_run(blank: Report, why: str) -> Report:
    nodes = [replace(node, reason=f"Nothing ran. {why}") for node in blank.nodes]
    return replace(blank, summary=why, nodes=nodes, coverage=[Limit("unchecked", [], why)])


def _described(model: Model) -> ModelReport:
    return ModelReport(model.name, model.format, model.sha256)


def _before_any_run(blank: Report, subject: Subject, plan: Plan, options: Options) -> Report:
    return replace(
        blank,
        against=_described(plan.feeding.original) if plan.feeding else plan.module.described if plan.module else None,
        deployment=DeploymentReport(**vars(options.deployment)),
        nodes=[node_row(node, Judgement("unchecked", NOT_REACHED), {}) for node in subject.graph.nodes],
        outputs=[OutputReport(name, None) for name in subject.graph.outputs],
        names=subject.conversion.names if subject.conversion else [],
        inputs_sha256=fingerprint(trial.original for trial in plan.trials if not (trial.step or trial.is_padded)),
    )


def _unconverted(blank: Report, graph: Graph, why: str) -> Report:
    """With no ONNX model to run, the report lists the CNTK functions themselves."""
    return replace(
        blank,
        summary=why,
        nodes=[NodeReport(node.name, node.op, "unchecked", f"Nothing ran. {why}") for node in graph.nodes],
        outputs=[OutputReport(name, None) for name in graph.outputs],
        names=[Name(uid, graph.labels.get(uid), None) for uid in graph.dynamic_ranks],
    )
