"""JUnit XML and Markdown, each read back by a parser of another project."""

from dataclasses import replace
from html import escape

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from junitparser import JUnitXml
from markdown_it import MarkdownIt

from nodewise.engine.report.schema import CodeSource, Finding, NodeReport, OutputReport
from nodewise.service.digest import printable
from nodewise.service.junit import junit_xml
from nodewise.service.markdown import markdown
from nodewise.service.terminal import print_report
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, noise, parse, report_on, write_case

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("case"), parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)


@pytest.fixture(scope="module")
def failed(case):
    return report_on(*case)


def results(report):
    """What each test case came to, but for those that passed."""
    (suite,) = JUnitXml.fromstring(junit_xml(report).encode())
    stated = suite.tests, suite.failures, suite.errors, suite.skipped
    suite.update_statistics()
    assert stated == (suite.tests, suite.failures, suite.errors, suite.skipped)
    assert suite.tests > len(report.nodes)
    return {case.name: type(case.result[0]).__name__ for case in suite if case.result}


def test_junit_fails_the_wrong_node_and_the_verdict_alone(failed):
    assert results(report_on(TINY, TINY_INPUTS)) == {}
    assert results(failed) == {"verdict": "Failure", "total (ReduceSum)": "Failure"}


def test_junit_never_passes_an_unchecked_node_nor_its_run(tmp_path):
    proto = parse("(float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.SampleOp (x) }")
    report = report_on(*write_case(tmp_path, proto, x=noise(2, 2)))
    assert results(report) == {"verdict": "Error", "y (SampleOp)": "Skipped"}
    assert "Incomplete" in markdown(report)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (CodeSource("head.fc", "net.py", 12), "From module head.fc, net.py:12."),
        (CodeSource("", None, None), "From the root module."),
        (CodeSource(None, "net.py", None), "From net.py."),
    ],
)
def test_a_findings_source_is_told_in_every_form(failed, capsys, source, words):
    report = replace(failed, findings=[replace(failed.findings[0], source=source)])
    print_report(report, [])
    for text in (capsys.readouterr().out, markdown(report).replace("`", ""), junit_xml(report)):
        assert words in text
    assert ('file="net.py" line="12"' in junit_xml(report)) == bool(source.line)


def test_a_waived_fault_is_shown_but_fails_nothing(case):
    report = report_on(*case, waive=("total",))
    assert results(report) == {"total (ReduceSum)": "Skipped"}
    assert "**waived (kernel):** onnxruntime computes total" in markdown(report)


def test_junit_fails_a_finding_whose_nodes_are_right_or_that_has_none():
    report = report_on(TINY, TINY_INPUTS)
    node = report.nodes[0]
    findings = [Finding("optimizer", "error", [node.name], "Fused."), Finding("crash", "error", [], "Refused.")]
    failures = ["verdict", "finding 2 (crash)", f"{node.name} ({node.op})"]
    assert results(replace(report, verdict="fail", findings=findings)) == dict.fromkeys(failures, "Failure")


def named(report, name, copies=1):
    wrong = next(node for node in report.nodes if node.status == "wrong")
    unchecked = [NodeReport(name, name, "unchecked", f"{number}{name}") for number in range(copies)]
    return replace(
        report,
        summary=f"{name}.",
        model=replace(report.model, name=name),
        findings=[Finding("kernel", "error", [name], name)] * copies,
        nodes=[replace(wrong, name=name, op=name)] * copies + unchecked,
        outputs=[OutputReport(name, wrong.drift)] * copies,
        remarks=[name] * copies,
    )


def structure(page):
    return [tag.partition(">")[0] for tag in page.split("<")]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("a1_*`|\\[]()<>&#@:;!~$ \n\0ü", max_size=12).map(lambda text: f"{text.strip()}a"))
@example("<img src=x>]]>\x1b\ud800\uffff")
@example("[a](b) __a__ #")
def test_a_name_stays_text_in_both(failed, name):
    report = named(failed, name)
    assert results(report)[printable(f"{name} ({name})")]
    page = GITHUB.render(markdown(report)).replace("<code>", "").replace("</code>", "")
    assert structure(page) == structure(GITHUB.render(markdown(named(failed, "plain"))))
    shown = escape(printable(name)).replace("&#x27;", "'")
    assert (f"<td>{shown}</td>" in page, f"</strong> {shown}</li>" in page) == (True, True)


def test_markdown_mentions_nobody_and_links_nowhere(failed):
    assert "`@team` `#12` `http://localhost/a` `:smile:`" in markdown(
        named(failed, "@team #12 http://localhost/a :smile:")
    )


@pytest.mark.parametrize("name", ["`" * 5000, "語" * 5000, "@ " * 5000, "a" * 5000], ids=lambda name: name[0])
def test_markdown_fits_a_comment_and_says_what_it_left_out(failed, name):
    text = markdown(named(failed, name, copies=30))
    assert (len(text.encode()) < 65536, text.count("and 20 more in the full report")) == (True, 4)
