"""Messages are written for onnxruntime, the usual case. For any other runtime, its own name takes that one's place."""

import re
from dataclasses import replace

from nodewise.engine.deployment import DEFAULT_RUNTIME
from nodewise.engine.report.schema import Finding, Report


def with_runtime_named(report: Report, title: str) -> Report:
    """The user's own names for files, nodes and tensors stay as they are, and so does what a runtime says."""
    if title == DEFAULT_RUNTIME:
        return report
    names = {report.model.name, title, *(name for node in report.nodes for name in (node.name, node.op))}
    names |= {report.against.name} if report.against else set()
    kept = sorted((name for name in names if DEFAULT_RUNTIME in name and name != DEFAULT_RUNTIME), key=len)
    theirs = "|".join([r'"[^"]*"', r" says: .*", *map(re.escape, reversed(kept))])
    pattern = re.compile(rf"({theirs})|(?<![\w/.-]){DEFAULT_RUNTIME}(?![\w/-]|\.\w| \()", re.DOTALL)

    def word(found: re.Match[str]) -> str:
        opens = found.start() == 0 or found.string.endswith(". ", 0, found.start())
        return found[1] or (title[0].upper() + title[1:] if opens else title)

    def named(text: str) -> str:
        return pattern.sub(word, text)

    def named_finding(finding: Finding) -> Finding:
        places = [replace(p, headline=named(p.headline), explanation=named(p.explanation)) for p in finding.places]
        return replace(finding, message=named(finding.message), places=places)

    return replace(
        report,
        summary=named(report.summary),
        findings=list(map(named_finding, report.findings)),
        coverage=[replace(limit, message=named(limit.message)) for limit in report.coverage],
        nodes=[replace(node, reason=named(node.reason)) if node.reason else node for node in report.nodes],
    )
