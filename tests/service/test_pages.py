"""The pages, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import CNTK, FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, parse, write_case
from tests.support.service import PATIENCE_SECONDS, Service, need_program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    program = need_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def upload(page, service, model, inputs, label=""):
    page.goto(service.url)
    page.set_input_files("[name=model]", model)
    page.set_input_files("[name=inputs]", inputs)
    page.fill("[name=label]", label)
    page.get_by_role("button", name="Check").click()


def test_an_upload_leads_to_its_report_and_into_the_history(page, service):
    upload(page, service, TINY, TINY_INPUTS, "first try")
    expect(page.locator("#verdict")).to_contain_text("All 6 nodes are right")
    expect(page.locator("#node-table tbody .badge")).to_have_text(["ok"] * 6)
    page.get_by_role("link", name="nodewise").click()
    expect(page.locator("#history tbody tr").first).to_contain_text("first try")


def test_a_finding_links_to_its_node_and_users_text_stays_text(page, service, tmp_path):
    name = '<img src=x> "größe" #1 %20'
    proto = parse(FAULTY_SUM)
    proto.graph.node[2].name = name
    model, inputs = write_case(tmp_path, proto, x=FAULTY_SUM_INPUT)
    upload(page, service, shutil.copy(model, tmp_path / "<i>größe 1.onnx"), inputs, "<script>label")
    expect(page.locator("#verdict .badge")).to_have_text("fail")
    expect(page.locator("h1")).to_have_text("<i>größe 1.onnx <script>label")
    page.locator("#findings").get_by_role("link", name=name).click()
    expect(page.locator("tr:target .badge")).to_have_text("wrong")
    expect(page.locator("img, i, script")).to_have_count(0)


def test_a_cntk_report_shows_the_names_and_offers_the_model(page, service):
    upload(page, service, CNTK / "convnet/model.cntk", CNTK / "convnet/inputs.npz")
    expect(page.locator("#name-table tr", has_text="pool1")).to_contain_text("_Output_0")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the ONNX model").click()
    assert download.value.suggested_filename == "model.onnx"


def test_a_file_that_is_no_model_is_explained(page, service):
    upload(page, service, TINY_INPUTS, [])
    expect(page.locator("#state")).to_contain_text("tiny.npz is not an ONNX or CNTK model")


def test_a_refused_form_keeps_what_was_typed(page, service):
    page.goto(service.url)
    page.set_input_files("[name=model]", TINY)
    page.get_by_text("More").click()
    page.fill("[name=options]", '{"seed": -1}')
    page.get_by_role("button", name="Check").click()
    expect(page.get_by_role("alert")).to_contain_text("options.seed")
    expect(page.locator("[name=options]")).to_have_value('{"seed": -1}')


def test_signing_in_leads_back_to_the_page_that_was_asked_for(page, tmp_path):
    with Service(tmp_path, "--workers", "0", token="sesame") as service:
        page.goto(service.submit(wait=0).json()["page_url"])
        for token in ("wrong", "sesame"):
            page.fill("[name=token]", token)
            page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#state")).to_contain_text("Waiting for a worker")
