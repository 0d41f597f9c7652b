"""One verification, from the user's files to the report."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import onnx

from engine import __version__
from engine.device import Device, choose_device
from engine.errors import InputError, Unsupported
from engine.formats.model import Model, load_model
from engine.outputs import with_outputs
from engine.report import Environment, Finding, ModelReport, Name, NodeReport, OutputReport, RecordedReport, Report
from engine.request import Request
from engine.run import run_model
from engine.samples import Sample, generate_sample, read_samples
from engine.verify.findings import Tally, crash_finding, lost_outputs, summarise, verdict_of
from engine.verify.observe import observe
from engine.verify.recorded import Recording, check_budget, check_recording, read_recording
from engine.verify.session import VERSION, Crash
from engine.verify.subject import Subject
from engine.verify.trace import Tracer

Progress = Callable[[int, int], None]  # Nodes checked, and nodes in all.

SCOPE = "The model ran as written, with onnxruntime's graph optimisations off. The optimised graph was not checked."


@dataclass(frozen=True)
class Outcome:
    report: Report
    converted: onnx.ModelProto | None = None


def check(request: Request, progress: Progress = lambda done, total: None, device: Device | None = None) -> Outcome:
    device = device or choose_device(request.options.device)
    model = with_outputs(load_model(request.model), request.options.outputs)
    remarks = list(model.graph.remarks)
    if request.inputs:
        if request.options.shapes:
            raise InputError("wrong_options", "Shapes are for generated inputs. Give shapes or input files, not both.")
        samples = read_samples(model, request.inputs, remarks)
    else:
        samples = [generate_sample(model, request.options, remarks)]
    try:
        subject = Subject.of(model, request.options.opset)
    except Unsupported as error:
        return Outcome(_unconverted(model, device, str(error), remarks))
    remarks += subject.conversion.remarks if subject.conversion else []
    recording = read_recording(model, request.expected) if request.expected else None
    if recording and (len(samples) > 1 or (samples[0] and not request.inputs)):
        given = f"{len(samples)} samples were" if request.inputs else "no inputs were"
        raise InputError("wrong_options", f"{recording.file} belongs to one sample of inputs, but {given} given.")
    if len(samples) > 1:
        remarks.append(f"Each node shows its worst of {len(samples)} samples.")
    report = _verify(subject, samples, recording, request, device, progress, remarks)
    return Outcome(report, subject.proto if subject.conversion else None)


def _verify(
    subject: Subject,
    samples: list[Sample],
    recording: Recording | None,
    request: Request,
    device: Device,
    progress: Progress,
    remarks: list[str],
) -> Report:
    tracer, tally = Tracer(subject.proto, subject.graph, device), Tally(subject)
    findings: list[Finding] = []
    recorded: list[RecordedReport] = []
    done, total = itertools.count(1), len(subject.graph.nodes) * len(samples)
    for sample in samples:
        try:
            seen = observe(subject, tracer, sample, device, lambda: progress(next(done), total))
        except Crash as crash:
            # If the engine cannot run it either, the inputs do not suit the model, and that error says how.
            with contextlib.suppress(Unsupported):
                run_model(subject.model, sample, device)
            findings.append(crash_finding(subject, crash))
            break
        tally.add(seen)
        found = lost_outputs(seen) + check_budget(
            subject, seen, request.options, recording.tensors if recording else {}
        )
        if recording:
            recorded, differing = check_recording(subject, recording, seen, request.options, remarks)
            found += differing
        findings += [new for new in found if all((new.kind, new.nodes) != (old.kind, old.nodes) for old in findings)]
    findings = sorted([*tally.findings(), *findings], key=lambda finding: finding.severity != "error")
    nodes = tally.nodes()
    summary = summarise(findings, nodes, sum(judgement.status == "ok" for judgement in tally.conversions.values()))
    names = subject.conversion.names if subject.conversion else []
    return _report(subject.model, device, summary, [*remarks, SCOPE], findings, nodes, tally.outputs(), recorded, names)


def _unconverted(model: Model, device: Device, why: str, remarks: list[str]) -> Report:
    """With no ONNX model to run, the report lists the CNTK functions themselves."""
    graph = model.graph
    nodes = [NodeReport(node.name, node.op, "unchecked", f"Nothing ran. {why}") for node in graph.nodes]
    names = [Name(uid, graph.labels.get(uid), None) for uid in graph.dynamic_ranks]
    return _report(
        model, device, why, remarks, [], nodes, [OutputReport(name, None) for name in graph.outputs], [], names
    )


def _report(
    model: Model,
    device: Device,
    summary: str,
    remarks: list[str],
    findings: list[Finding],
    nodes: list[NodeReport],
    outputs: list[OutputReport],
    recorded: list[RecordedReport],
    names: list[Name],
) -> Report:
    return Report(
        verdict=verdict_of(findings, nodes),
        summary=summary,
        model=ModelReport(model.name, model.format, model.sha256),
        environment=Environment(device.engine, device.provider, VERSION, __version__),
        remarks=list(dict.fromkeys(remarks)),
        findings=findings,
        nodes=nodes,
        outputs=outputs,
        expected=recorded,
        names=names,
    )
