"""A report as JUnit XML: a test case for the verdict, one for each node, and one for each finding that has no node."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from nodewise.engine.report.schema import CodeSource, Finding, NodeReport, Report
from nodewise.service.digest import coverage_lines, finding_text, printable, standing

Result = Literal["failure", "error", "skipped"]
# CI systems show a run with skipped cases as green, so a verdict of `incomplete` is an error of its own.
VERDICTS: dict[str, Result | None] = {"pass": None, "fail": "failure", "incomplete": "error"}


@dataclass(frozen=True)
class Case:
    name: str
    result: Result | None  # None is a pass.
    kind: str
    message: str
    findings: Sequence[Finding]
    source: CodeSource | None = None


def _faulty(name: str, findings: Sequence[Finding]) -> Case | None:
    if error := next((finding for finding in findings if finding.severity == "error"), None):
        return Case(name, "failure", error.kind, finding_text(error), findings, error.source)
    if waived := next((finding for finding in findings if finding.waived), None):
        return Case(
            name, "skipped", waived.kind, f"{'Known' if waived.since else 'Waived'}. {finding_text(waived)}", findings
        )
    return None


def _node_case(node: NodeReport, findings: Sequence[Finding]) -> Case:
    name = f"{node.name} ({node.op})"
    result: Result | None = None if node.status == "ok" else "failure" if node.status == "wrong" else "skipped"
    case = _faulty(name, findings) or Case(name, result, node.status, f"{node.status}: {node.reason}", findings)
    return replace(case, source=node.source or case.source)


def _cases(report: Report) -> list[Case]:
    names = {node.name for node in report.nodes}
    cases = [Case("verdict", VERDICTS[report.verdict], report.verdict, report.summary, report.findings)]
    at_node = defaultdict(list)
    for number, finding in enumerate(report.findings, 1):
        for name in finding.nodes:
            at_node[name].append(finding)
        if names.isdisjoint(finding.nodes) and (case := _faulty(f"finding {number} ({finding.kind})", [finding])):
            cases.append(case)
    return cases + [_node_case(node, at_node[node.name]) for node in report.nodes]


def _add(suite: Element, case: Case) -> None:
    element = SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(case.name), time="0")
    if case.source and case.source.file:  # CI systems link the case to that place.
        element.attrib |= {"file": printable(case.source.file)} | (
            {"line": str(case.source.line)} if case.source.line else {}
        )
    details = [printable(f"{standing(finding)}: {finding_text(finding)}") for finding in case.findings]
    if case.result:
        # Some CI systems show only the attribute, and others only the text.
        message = printable(case.message)
        SubElement(element, case.result, message=message, type=case.kind).text = "\n".join(details) or message
    elif details:
        SubElement(element, "system-out").text = "\n".join(details)


def junit_xml(report: Report) -> str:
    cases = _cases(report)
    results = Counter(case.result for case in cases)
    counts = {"tests": len(cases), "failures": results["failure"], "errors": results["error"], "time": 0}
    totals = {key: str(count) for key, count in counts.items()}
    root = Element("testsuites", totals, name="nodewise")
    suite = SubElement(root, "testsuite", totals, name=printable(report.model.name), skipped=str(results["skipped"]))
    properties = SubElement(suite, "properties")
    for name, value in {"sha256": report.model.sha256, **vars(report.environment)}.items():
        SubElement(properties, "property", name=name, value=printable(str(value)))
    for case in cases:
        _add(suite, case)
    SubElement(suite, "system-out").text = "\n".join(
        map(printable, [report.summary, *coverage_lines(report), *report.remarks])
    )
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
