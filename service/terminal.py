"""A report as the command line prints it."""

from collections import Counter

from engine.report import Report
from service.figures import agreement

LISTED = 10


def printable(text: str) -> str:
    """Users' text must not steer the terminal, so control characters are spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _some(lines: list[str]) -> list[str]:
    return lines[:LISTED] + ([f"... and {len(lines) - LISTED} more; see --json or --html."] if lines[LISTED:] else [])


def report_text(report: Report) -> str:
    reasons = Counter(node.reason for node in report.nodes if node.status == "unchecked")
    example = {node.reason: node.name for node in reversed(report.nodes)}
    environment = report.environment
    lines = [
        *_some([f"{finding.severity} ({finding.kind}): {finding.message}" for finding in report.findings]),
        *_some(
            [
                f"unchecked: {example[reason]}{f' and {count - 1} more' if count > 1 else ''}. {reason}"
                for reason, count in reasons.items()
                if reason and report.summary not in reason
            ]
        ),
        *_some([f"output {o.name}: against float64, {agreement(o.drift)}" for o in report.outputs if o.drift]),
    ]
    if report.expected:
        agreeing = sum(tensor.error is not None and tensor.error.ratio <= 1 for tensor in report.expected)
        lines.append(f"recorded tensors: {agreeing} of {len(report.expected)} agree")
    lines += [f"remark: {remark}" for remark in report.remarks]
    lines.append(f"engine {environment.engine}, onnxruntime {environment.onnxruntime} on {environment.provider}")
    head = f"{report.verdict.upper()} {report.model.name}: {report.summary}"
    return "\n".join([printable(head), *(f"  {printable(line)}" for line in lines)])
