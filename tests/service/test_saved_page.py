"""The report as one saved file, in a real browser: its graph, plot, tables and downloads."""

import csv
import html
import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from nodewise.engine.report.schema import (
    UNBOUNDED,
    CodeSource,
    Drift,
    Environment,
    Finding,
    LocalError,
    ModelReport,
    Name,
    NodeReport,
    Report,
    TensorReport,
)
from nodewise.service.changes import changes
from nodewise.service.html import standalone_report
from tests.support import browser as browsing

browser, page = browsing.browser, browsing.page

SCOPED = [f"/net/layer.{layer}/step{step}" for layer in range(8) for step in range(20)]
CULPRIT = "/net/layer.5/step10"


def chain(names, wrong=None):
    """A report on nodes that each feed the next, with errors that grow along the chain."""
    tensors = [TensorReport(f"t{place}", "float32[2]") for place in range(len(names) + 1)]
    nodes = [
        NodeReport(
            name,
            "Exp",
            "wrong" if name == wrong else "ok",
            local=LocalError(UNBOUNDED if name == wrong else place / len(names), 1e-7, [0]),
            drift=Drift(1e-7, 120.0),
            inputs=[tensors[place]],
            outputs=[tensors[place + 1]],
        )
        for place, name in enumerate(names)
    ]
    return Report(
        verdict="fail" if wrong else "pass",
        summary="A chain.",
        model=ModelReport("chain.onnx", "onnx", ""),
        environment=Environment("numpy", "CPUExecutionProvider", "1", "1"),
        findings=[Finding("kernel", "error", [wrong], "It is wrong.")] if wrong else [],
        nodes=nodes,
    )


@pytest.fixture
def show(page, tmp_path):
    def save_and_open(report, fragment=""):
        (tmp_path / "report.html").write_text(standalone_report(report), encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri() + fragment)

    return save_and_open


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_graph_opens_in_the_culprits_scope_centred_on_it_and_zooms(page, show):
    show(chain(SCOPED, CULPRIT))
    expect(page.locator("#scopes button")).to_have_text(["model", "layer.5"])
    expect(page.locator("#graph .outside .title")).to_have_text(["layer.4 ▸", "layer.6 ▸"])
    culprit = page.locator("#graph .fault")
    assert centre(culprit) == pytest.approx(centre(page.locator("#graph")), abs=2)
    assert centre(page.locator("#graph .box", has_text="step11"))[1] > centre(culprit)[1] + 30
    width = culprit.bounding_box()["width"]
    page.get_by_role("button", name="Zoom in").click()
    assert culprit.bounding_box()["width"] > 1.2 * width
    page.locator("#graph .box", has_text="step11").click()
    expect(page.locator("#panel-head h3")).to_have_text("/net/layer.5/step11")


def test_the_keyboard_alone_reaches_a_node_and_its_link_opens_it_again(page, show):
    show(chain(SCOPED, CULPRIT))
    page.locator("#graph").press("Escape")
    expect(page.locator("#graph .fault .title")).to_have_text("✕ layer.5 ▸")
    for key in ("Tab", "Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#panel-head h3")).to_have_text("/net/layer.1/step0")
    page.locator("#plot").press("ArrowRight")
    page.reload()
    expect(page.locator("#panel-head h3")).to_have_text("/net/layer.1/step1")


def test_a_click_on_the_plots_spike_chooses_the_culprit(page, show):
    show(chain(SCOPED, CULPRIT), "#node:%2Fnet%2Flayer.0%2Fstep0")
    expect(page.locator("#panel-head h3")).to_have_text(SCOPED[0])
    page.locator("#plot .cross").first.click()
    expect(page.locator("#panel-head h3")).to_have_text(CULPRIT)


def test_thousands_of_nodes_without_scopes_are_drawn_in_runs(page, show):
    show(chain([f"n{place}" for place in range(2000)], "n1234"))
    expect(page.locator("#scopes button")).to_have_text(["model", "#1201 to #1300"])
    expect(page.locator("#graph .box")).to_have_count(102)


def test_the_table_sorts_filters_and_searches_the_rows_that_are_not_shown_too(page, show):
    show(chain(SCOPED, CULPRIT))
    names, tools = page.locator("#node-table .name"), page.locator("[data-tools=node-table]")
    expect(names).to_have_count(50)
    page.get_by_role("button", name="Error / bound").click()
    assert names.all_inner_texts()[:2] == [CULPRIT, SCOPED[-1]]
    page.get_by_role("button", name="Show more").click()
    expect(names).to_have_count(160)
    tools.get_by_role("searchbox").fill("STEP10 exp")
    expect(names).to_have_count(8)
    tools.get_by_role("combobox").select_option("wrong")
    expect(names).to_have_text([CULPRIT])


def test_a_chosen_node_has_a_row_wherever_it_lies_and_an_unknown_one_is_said_to_be(page, show):
    show(chain(SCOPED, CULPRIT), "#node:%2Fnet%2Flayer.7%2Fstep19")
    expect(page.locator("#node-table [aria-current] .name")).to_have_text(SCOPED[-1])
    page.locator("#plot").press("ArrowLeft")
    expect(page.locator("#node-table [aria-current] .name")).to_have_text(SCOPED[-2])
    page.goto(page.url.partition("#")[0] + "#node:gone")
    for _ in ("followed", "opened"):
        expect(page.locator("#panel")).to_contain_text("This report has no node gone")
        expect(page.locator("#node-table [aria-current], #graph [aria-current]")).to_have_count(0)
        page.reload()


def test_links_and_the_graph_work_in_a_notebooks_frame(page, tmp_path):
    text = html.escape(standalone_report(chain(["a", "b", "c"], "b")))
    notebook = tmp_path / "notebook.html"
    notebook.write_text(
        f'<meta charset=utf-8><iframe sandbox="allow-scripts" width=1200 height=800 srcdoc="{text}"></iframe>', "utf-8"
    )
    page.goto(notebook.as_uri())
    frame = page.frame_locator("iframe")
    for chosen, name in ((frame.locator("#graph .box").first, "a"), (frame.locator("#node-table a").last, "c")):
        chosen.click()
        expect(frame.locator("#panel-head h3")).to_have_text(name)


def test_nodes_are_grouped_by_their_modules_and_a_finding_tells_its_line(page, show):
    report = chain([f"n{place}" for place in range(100)], "n45")
    nodes = [replace(n, source=CodeSource(f"blocks.{i // 20}.<b>", "net.py", i)) for i, n in enumerate(report.nodes)]
    show(replace(report, nodes=nodes, findings=[replace(report.findings[0], source=nodes[45].source)]))
    expect(page.locator("#scopes button")).to_have_text(["model", "blocks.2"])
    for part in ("#findings", "#panel"):
        expect(page.locator(part)).to_contain_text("From module blocks.2.<b>, net.py:45")


def test_names_are_found_from_either_side_and_stay_text_everywhere(page, show):
    odd = '</script><!--<img src=x> "größe", 100%'
    names = [Name("=1+1", odd, "t1"), Name("Times7", None, None)]
    report = chain([odd, "__proto__"], odd)
    show(replace(report, names=names, nodes=[replace(report.nodes[0], attributes={odd: odd}), report.nodes[1]]))
    expect(page.locator("#panel-foot dt").first).to_have_text(odd)
    expect(page.locator("img")).to_have_count(0)
    for word, source in (("t1", "=1+1"), ("times", "Times7")):
        page.get_by_role("searchbox", name="Search either side").fill(word)
        expect(page.locator("#name-table td:first-child")).to_have_text([source])
    files = []
    for form in ("CSV", "JSON"):
        with page.expect_download() as download:
            page.get_by_role("button", name=form).click()
        files.append(download.value.path().read_text(encoding="utf-8-sig"))
    assert list(csv.reader(files[0].splitlines()))[1] == ["'=1+1", odd, "t1", "converter"]
    assert json.loads(files[1]) == [vars(name) for name in names]


@pytest.mark.parametrize("nodes", [[], [NodeReport("lone", "Odd", "unchecked", "Nothing ran.")]])
def test_a_report_without_tensors_or_without_nodes_opens(page, show, nodes):
    show(replace(chain([]), nodes=nodes), "#node:%E2%8")
    expect(page.locator("#graph .title")).to_have_text(["? Odd" for _ in nodes])


def test_a_comparison_leaves_out_small_moves():
    before = chain(["same", "drifts", "goes"])
    same, drifts, goes = before.nodes
    nodes = [
        replace(same, drift=Drift(1e-7, 118.0)),
        replace(drifts, drift=Drift(0.1, 40.0)),
        replace(goes, name="new"),
    ]
    found = changes(before, replace(before, nodes=nodes)).nodes
    assert [(change.name, change.what) for change in found] == [
        ("drifts", "drift"),
        ("new", "added"),
        ("goes", "removed"),
    ]
