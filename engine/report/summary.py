"""The report in a few sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.findings import by_cause
from nodewise.engine.report.schema import SNR_LIMIT_DB, TRACE, Report
from nodewise.engine.report.wording import counted, listed, title

NARROW_FLOAT = "narrow float"  # The cause of the note that gives the size of that loss.


def summarise(report: Report, diagnoses: Sequence[Diagnosis], functions_proven: int, deployed_checked: bool) -> str:
    faults = [first for first, *_ in by_cause(diagnoses) if first.severity == "error" or first.waived]
    kinds, sentences = {fault.kind for fault in faults}, list(_faults(report, faults))
    if "crash" in kinds and all(node.status != "ok" for node in report.nodes):
        return " ".join(sentences)
    sentences += _nodes(report, as_written=not deployed_checked or bool(kinds & {"optimizer", "crash", "conversion"}))
    sentences += [limit.message for limit in report.coverage if limit.kind == "unchecked"][:1]
    proven = not kinds & {"conversion", "quantization"} and all(node.status != "unchecked" for node in report.nodes)
    if proven and functions_proven:
        sentences.append(f"The conversion matches CNTK in {counted(functions_proven, 'function', 'functions')}.")
    if proven and report.against and report.verdict == "pass":
        lossy = any(found.kind == "quantization" for found in diagnoses)
        sentences.append(f"It computes what {report.against.name} does{', but for deliberate loss' * lossy}.")
    sentences += [f"{found.headline}." for found in diagnoses if found.cause == NARROW_FLOAT]
    return " ".join([*sentences, *_distance(report), *_generation(report), *_gradients(report)])


def _generation(report: Report) -> Iterator[str]:
    if not (report.against and (found := report.generation)):
        return
    figures = f"{found.top1_agreement:.0%} of its best tokens agree, and the mean KL divergence is {found.kl_mean:.2g}"
    if found.first_divergence is None:
        tokens = counted(len(found.predictions), "token", "tokens")
        yield f"It writes the same {tokens} as {found.reference}: {figures}."
    else:
        yield f"It writes other text than {found.reference} from step {found.first_divergence} on: {figures}."


def _faults(report: Report, faults: Sequence[Diagnosis]) -> Iterator[str]:
    told = [fault for fault in faults if fault.kind != "kernel" or len(fault.nodes) > 1]
    in_regions = {name for fault in told if fault.kind == "kernel" for name in fault.nodes}
    if wrong := [title(node) for node in report.nodes if node.status == "wrong" and node.name not in in_regions]:
        yield f"onnxruntime computes {listed(wrong)} wrongly."
    for kind in dict.fromkeys(fault.kind for fault in told):
        first, *others = (fault for fault in told if fault.kind == kind)
        more = f" ({counted(len(others), 'more finding', 'more findings')} like it)" if others else ""
        yield f"{first.headline}{more}."
    if waived := sum(fault.waived for fault in faults):
        yield "That is waived." if waived == len(faults) else f"Waived: {waived} of these faults."


def _nodes(report: Report, as_written: bool) -> Iterator[str]:
    statuses = Counter(node.status for node in report.nodes)
    if statuses["unchecked"]:
        ops = list(dict.fromkeys(node.op for node in report.nodes if node.status == "unchecked"))
        yield f"{counted(statuses['unchecked'], 'node', 'nodes')} could not be checked ({listed(ops)})."
    if open_ended := statuses["ambiguous"] + statuses["random"]:
        yield f"{counted(open_ended, 'node has', 'nodes have')} more than one right answer."
    how = " as written" if as_written else ""
    if report.environment.runtime and report.environment.runtime.name == TRACE:
        how = " in the trace"
    if (right := statuses["ok"]) == len(report.nodes):
        how = how or ", as written and as deployed"
        if right == 1 and report.nodes[0].op in ("If", "Loop", "Scan"):
            yield f"Its {report.nodes[0].op} and the nodes that ran inside it are right{how}."
        else:
            yield f"Its one node is right{how}." if right == 1 else f"All {right} nodes are right{how}."
    elif right:
        yield f"The other node is right{how}." if right == 1 else f"The other {right} nodes are right{how}."
    elif open_ended == len(report.nodes):
        yield f"No node is computed wrongly{how or ', as written or as deployed'}."


def _distance(report: Report) -> Iterator[str]:
    measured = [(output.against, output.name) for output in report.outputs if output.against]
    if not measured or report.generation:  # That says more than a cache's figure.
        return
    worst, name = min(measured, key=lambda item: item[0].snr_db)
    if SNR_LIMIT_DB > worst.snr_db > -SNR_LIMIT_DB:
        which = f'its worst output, "{name}",' if len(measured) > 1 else f'"{name}"'
        yield f"As deployed, {which} agrees with {worst.reference} to {worst.snr_db:.1f} dB."


def _gradients(report: Report) -> Iterator[str]:
    statuses = Counter[str](gradient.status for gradient in report.gradients)
    words = {
        "ok": "right",
        "ambiguous": "as right as kinks allow",
        "negligible": "too small to judge",
        "wrong": "wrong",
    }
    if statuses:
        yield f"Recorded gradients: {', '.join(f'{statuses[s]} {word}' for s, word in words.items() if statuses[s])}."
