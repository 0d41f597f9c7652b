"""What a short form of the report picks out and says, the same in a terminal, in Markdown and in JUnit XML."""

from collections import Counter

from nodewise.engine.report.schema import Finding, NodeReport, OutputReport, Report
from nodewise.engine.report.wording import listed
from nodewise.service.figures import agreement, figure

WORST_NODES = 5


def printable(text: str) -> str:
    """Users' text must not steer a terminal or break a document, so control characters are spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def standing(finding: Finding) -> str:
    return f"{'waived' if finding.waived else finding.severity} ({finding.kind})"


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


def _distances(output: OutputReport) -> list[str]:
    deployed = (
        [f"as deployed against {output.against.reference}, {agreement(output.against)}"] if output.against else []
    )
    return deployed + ([f"as written against float64, {agreement(output.drift)}"] if output.drift else [])


def output_lines(report: Report) -> list[str]:
    return [f"{output.name}: {'; '.join(found)}" for output in report.outputs if (found := _distances(output))]


def coverage_lines(report: Report) -> list[str]:
    return [f"{listed(limit.nodes)}. {limit.message}" if limit.nodes else limit.message for limit in report.coverage]


def recorded_lines(report: Report) -> list[str]:
    ratios = [tensor.error.ratio for tensor in report.expected if tensor.error]
    differing, unjudged = sum(ratio > 1 for ratio in ratios), len(report.expected) - len(ratios)
    counts = {"agree": len(ratios) - differing, "differ": differing, "have no counterpart or tolerance": unjudged}
    return [", ".join(f"{count} {what}" for what, count in counts.items() if count)] if report.expected else []


def environment_line(report: Report) -> str:
    environment = report.environment
    return f"engine {environment.engine}, onnxruntime {environment.onnxruntime} on {environment.provider}"
