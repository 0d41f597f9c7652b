"""What a short form of the report picks out and says, the same in a terminal, in Markdown and in JUnit XML."""

import json
from collections import Counter
from dataclasses import dataclass

from nodewise.engine.report.schema import Drift, Finding, NodeReport, OutputReport, Report
from nodewise.engine.report.wording import counted, listed
from nodewise.service.figures import agreement, figure, in_code

WORST_NODES = 5
CHANGE_WORDS = {"better": "better", "gone": "no longer reported"}


def printable(text: str) -> str:
    """Users' text must not steer a terminal or break a document, so control characters are spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def standing(finding: Finding) -> str:
    return f"{finding.since or ('waived' if finding.waived else finding.severity)} ({finding.kind})"


def worst_nodes(report: Report) -> list[NodeReport]:
    """The wrong nodes. Those that are right are of no interest."""
    wrong = [node for node in report.nodes if node.status == "wrong"]
    return sorted(wrong, key=lambda node: node.local.ratio if node.local else 0, reverse=True)[:WORST_NODES]


WORST_COLUMNS = ("wrong nodes", "operator", "status", "error / bound", "against float64")


def worst_row(node: NodeReport) -> tuple[str, ...]:
    return node.name, node.op, node.status, figure(node.local.ratio) if node.local else "-", agreement(node.drift)


def unchecked_lines(report: Report) -> list[str]:
    """One line for each reason that the summary does not give already."""
    unchecked = [node for node in report.nodes if node.status == "unchecked"]
    first = {node.reason: node.name for node in reversed(unchecked)}
    return [
        f"{first[reason]}{f' and {count - 1} more' if count > 1 else ''}. {reason}"
        for reason, count in Counter(node.reason for node in unchecked).items()
        if reason and report.summary not in reason
    ]


@dataclass(frozen=True)
class OutputFigure:
    """One figure of an output, with which run it is of and what that was held to."""

    label: str
    drift: Drift | None
    words: str


def output_figures(output: OutputReport) -> list[OutputFigure]:
    """What the user ships comes first."""
    reference = output.against.reference if output.against else ""
    drifts = {
        f"as deployed against {reference}": output.against,
        "as deployed against float64": output.deployed,
        "as written against float64": output.drift,
    }
    found = [OutputFigure(label, drift, agreement(drift)) for label, drift in drifts.items() if drift]
    if output.deployed_shape is not None:
        found.insert(0, OutputFigure("as deployed against float64", None, f"another shape, {output.deployed_shape}"))
    return found


def _distances(output: OutputReport) -> list[str]:
    """The run as written is worth a mention only where it is not the deployed one's equal."""
    figures = output_figures(output)
    if output.deployed and output.drift and agreement(output.deployed) == agreement(output.drift):
        figures.pop()
    return [f"{each.label}, {each.words}" for each in figures]


def output_lines(report: Report) -> list[str]:
    return [f"{output.name}: {'; '.join(found)}" for output in report.outputs if (found := _distances(output))]


def token_text(token: int, text: str | None) -> str:
    return str(token) if text is None else json.dumps(text, ensure_ascii=False)


def generation_lines(report: Report) -> list[tuple[str, str]]:
    if (found := report.generation) is None:
        return []
    kl = f"KL divergence {figure(found.kl_mean)} on average and {figure(found.kl_max)} at worst"
    figures = f"against {found.reference}, {found.top1_agreement:.0%} of the best tokens agree; {kl}"
    texts = {"prompt": found.prompt, "it writes": found.text}
    texts |= {f"{found.reference} writes": found.reference_text} if report.against else {}
    quoted = [(label, token_text(0, text)) for label, text in texts.items() if text is not None]
    return [(f"decoding for {counted(found.steps, 'step', 'steps')}", figures), *quoted]


def finding_text(finding: Finding) -> str:
    return f"{finding.message} From {source}." if (source := in_code(finding.source)) else finding.message


def change_lines(report: Report) -> list[tuple[str, str]]:
    """What has changed since the baseline, each line with its label. What is merely known is no change."""
    failing = [(standing(f), finding_text(f)) for f in report.findings if f.since in ("new", "worse")]
    changes = report.baseline.changes if report.baseline else []
    return failing + [(CHANGE_WORDS[c.since], c.message) for c in changes if c.since in CHANGE_WORDS]


def finding_lines(report: Report) -> list[tuple[str, str]]:
    """The findings that are not among the changes."""
    return [(standing(f), finding_text(f)) for f in report.findings if f.since not in ("new", "worse")]


def coverage_lines(report: Report) -> list[str]:
    return [f"{listed(limit.nodes)}. {limit.message}" if limit.nodes else limit.message for limit in report.coverage]


def recorded_lines(report: Report) -> list[str]:
    ratios = [tensor.error.ratio for tensor in report.expected if tensor.error]
    differing, unjudged = sum(ratio > 1 for ratio in ratios), len(report.expected) - len(ratios)
    counts = {"agree": len(ratios) - differing, "differ": differing, "have no counterpart or tolerance": unjudged}
    return [", ".join(f"{count} {what}" for what, count in counts.items() if count)] if report.expected else []


def environment_line(report: Report) -> str:
    environment = report.environment
    return f"engine {environment.engine}, {environment.judged}"
