"""The pages, in a real browser."""

import json
import shutil
import subprocess
import sys
import zipfile

import onnxruntime
import pytest
from playwright.sync_api import expect

from tests.support import browser as browsing
from tests.support.models import CNTK, FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, parse, write_case
from tests.support.service import eventually

browser, page = browsing.browser, browsing.page

DROP = """(zone, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    zone.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@pytest.fixture
def faulty(tmp_path):
    return write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)


def drop(page, zone, *paths):
    page.locator(zone).evaluate(DROP, [(path.name, list(path.read_bytes())) for path in paths])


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
    expect(page.locator("#panel-head h3")).to_have_text(name)
    expect(page.locator("img, i, script:not([type])")).to_have_count(0)


def test_a_cntk_report_shows_the_names_and_offers_the_model(page, service):
    upload(page, service, CNTK / "convnet/model.cntk", CNTK / "convnet/inputs.npz")
    expect(page.locator("#name-table tr", has_text="pool1")).to_contain_text("_Output_0")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the ONNX model").click()
    assert download.value.suggested_filename == "model.onnx"


def test_a_file_that_is_no_model_is_explained(page, service):
    upload(page, service, TINY_INPUTS, [])
    expect(page.locator("#state")).to_contain_text("tiny.npz is not an ONNX or CNTK model")


def test_a_refusal_stands_beside_its_field_and_nothing_is_lost(page, service):
    page.goto(service.url)
    page.set_input_files("[name=model]", TINY)
    page.get_by_text("Budget, deployment and device").click()
    page.fill("[name=options]", '{"seed": -1}')
    page.get_by_role("button", name="Check").click()
    expect(page.locator("label:has([name=options]) .problem")).to_contain_text("options.seed")
    page.fill("[name=options]", '{"seed": 1}')
    page.get_by_role("button", name="Check").click()
    expect(page.locator("h1")).to_have_text("tiny.onnx")


def test_a_dropped_faulty_model_leads_to_its_heat_map_and_a_reproduction_that_runs(page, service, faulty, tmp_path):
    page.goto(service.url)
    drop(page, "#drop-model", *reversed(faulty))
    page.get_by_role("button", name="Check").click()
    expect(page.locator("#graph .fault[aria-current]")).to_contain_text("✕ ReduceSum")
    expect(page.get_by_role("img", name="Heat map: 1 of 2 cells")).to_be_visible()
    expect(page.locator("#panel .worst")).to_contain_text(str(-(2**60) - 9))
    with page.expect_download() as download:
        page.locator("#reproduction").get_by_role("link").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    script = page.locator("#reproduction pre").inner_text().split()[-1]
    assert subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True).stdout.startswith(b"WRONG")


def test_two_dropped_models_are_refused(page, service, faulty):
    page.goto(service.url)
    drop(page, "h1", TINY, faulty[0])
    expect(page.locator("#problem-model")).to_contain_text("not tiny.onnx and model.onnx")


def test_the_example_takes_one_click(page, service):
    page.goto(service.url)
    page.get_by_role("button", name="Try an example").click()
    expect(page.locator("#verdict")).to_contain_text("computes crop (Resize) wrongly")
    expect(page.locator("#panel .heat").first).to_contain_text("Axis 2 (32 long) runs down")


def test_without_scripts_an_upload_still_leads_to_the_heat_map(browser, service, faulty):
    with browser.new_context(java_script_enabled=False) as context:
        upload(page := context.new_page(), service, *faulty)
        expect(page.locator(".heat svg")).to_be_visible()
        expect(page.locator("#graph")).to_be_hidden()


def test_jobs_are_found_in_the_history_and_set_side_by_side(page, service, faulty, tmp_path):
    (tmp_path / "small").mkdir()
    healthy = write_case(tmp_path / "small", parse(FAULTY_SUM), x=FAULTY_SUM_INPUT % 7)
    for label, (model, inputs) in {"Search <b>one": healthy, "search two": faulty}.items():
        job = service.submit(model, [inputs], label=label).json()
    page.goto(service.url)
    page.get_by_role("searchbox").fill("search model.onnx")
    for verdict, labels in (("pass", ["Search <b>one"]), ("", ["search two", "Search <b>one"])):
        page.select_option("[name=verdict]", verdict)
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#history .label")).to_have_text(labels)
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#findings")).to_contain_text("New: Kernel error")
    expect(page.locator("#changed tbody td")).to_contain_text(["total", "status", "ok", "wrong"])
    ticked = page.locator("main").inner_text()
    page.goto(job["page_url"])
    page.get_by_role("link", name="Compare with the previous").click()
    expect(page.locator("main")).to_have_text(ticked, use_inner_text=True)


def test_a_comparison_of_no_jobs_or_of_a_first_one_is_explained(service, tmp_path):
    first = service.submit(shutil.copy(TINY, tmp_path / "never seen.onnx")).json()
    assert "Choose two jobs" in service.get("/jobs/compare").text
    assert "no earlier report on never seen.onnx" in service.get("/jobs/compare", params={"job": first["id"]}).text


def test_a_job_shows_its_waived_fault_its_settings_and_its_webhooks_log(page, service, receiver, faulty):
    receiver.statuses.append(503)
    options = json.dumps({"waive": ["total"], "optimization_level": "basic"})
    job = service.submit(faulty[0], faulty[1:], against=faulty[0], options=options, webhook_url=receiver.url).json()
    eventually(lambda: service.job(job["id"])["webhook"]["state"] == "delivered")
    page.goto(job["page_url"])
    expect(page.locator("#findings")).to_contain_text("Kernel error, waived")
    expect(page.locator("#setup")).to_contain_text("against model.onnx")
    expect(page.locator("#setup")).to_contain_text("optimisation level basic")
    expect(page.locator("#webhook td:nth-child(2)")).to_have_text(["503", "204"])


def test_signing_in_leads_back_to_the_page_that_was_asked_for(page, idle):
    page.goto(idle.submit(wait=0).json()["page_url"])
    for token in ("wrong", "secret"):
        page.fill("[name=token]", token)
        page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#state")).to_contain_text("Waiting for a worker")


def test_the_workers_page_leads_to_the_running_job_which_can_be_cancelled(page, service, endless):
    service.start(**endless)
    page.goto(service.url)
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#workers tbody tr")).to_contain_text(f"onnxruntime {onnxruntime.__version__}")
    page.get_by_role("link", name="running a job").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_contain_text("Cancelled")
