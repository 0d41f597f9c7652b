"""A team's day in the pages, behind a token, at a desktop's width and at a phone's."""

import json
import shutil

import numpy as np
import onnx
import pytest
import requests
from playwright.sync_api import expect

from tests.service.test_pages import drop
from tests.support import browser as browsing
from tests.support.command import nodewise
from tests.support.models import (
    FAULTY_FUSION,
    FAULTY_FUSION_INPUT,
    FAULTY_SUM,
    FAULTY_SUM_INPUT,
    TINY,
    TINY_INPUTS,
    noise,
    parse,
    write_case,
)
from tests.support.service import Service

browser, page = browsing.browser, browsing.page

WIDTHS = {"desktop": 1400, "phone": 360}
# Those that reach beyond the window, whether the page scrolls to them or a box inside it does.
OUT_OF_SIGHT = """() => [...document.querySelectorAll("td, button, input, select, .card, .drop")]
    .filter((each) => each.checkVisibility() && each.getBoundingClientRect().right > innerWidth)
    .map((each) => each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("team"), token="sesame") as running:
        yield running


def sign_in(page, token="sesame"):
    page.fill("[name=token]", token)
    click(page, "Sign in")


@pytest.fixture
def member(page, team):
    """Signed in, by way of the form's route."""
    page.request.post(f"{team.url}/sign-in", form={"token": "sesame"}, max_redirects=0)
    return page


def click(page, name, role="button"):
    page.get_by_role(role, name=name).first.click()


def assert_fits(page):
    """At both widths. The page stays at the phone's."""
    for width in WIDTHS.values():
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OUT_OF_SIGHT) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def jobs(team, **search):
    return team.get("/api/v1/jobs", params=search).json()["jobs"]


def test_links_survive_signing_in_and_signing_out_ends_the_cookie_for_good(page, team, tmp_path):
    model, inputs = write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    first, second = team.submit(model, [inputs], label="night 7").json(), team.submit(model, []).json()
    page.goto(link := f"{team.url}/jobs/compare?job={first['id']}&job={second['id']}#facts")
    sign_in(page, "wrong")
    sign_in(page)
    expect(page).to_have_url(link)
    expect(page.locator("#facts .marked th")).to_have_text(["Inputs changed"])
    expect(page.locator("#differs")).to_contain_text("may only be out of their reach")
    assert_fits(page)
    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    assert team.get("/api/v1/jobs", cookies=cookies, headers={"Authorization": None}).status_code == 200
    click(page, "Sign out")
    expect(page.locator("h1")).to_have_text("Sign in")
    assert team.get("/api/v1/jobs", cookies=cookies, headers={"Authorization": None}).status_code == 401
    page.goto(f"{first['report_url']}.html#node:after")
    sign_in(page)
    expect(page.locator("#panel-head h3")).to_have_text("after")
    expect(page.locator("h1")).to_have_text("model.onnx night 7")
    page.goto(first["page_url"])
    with page.expect_download() as download:
        click(page, "Download this page", "link")
    assert download.value.suggested_filename == "model-night-7-fail.html"


@pytest.mark.parametrize(
    "then", ["//elsewhere.example", "/../up", "https://elsewhere.example", "/\\elsewhere", "/%2e%2e/"]
)
def test_signing_in_leads_nowhere_but_to_the_service(team, then):
    with requests.Session() as visitor:
        visitor.trust_env = False
        answer = visitor.post(f"{team.url}/sign-in", {"token": "sesame"}, params={"then": then}, allow_redirects=False)
    assert answer.headers["location"] == "./"


@pytest.mark.parametrize("width", WIDTHS)
def test_an_optimiser_fault_is_seen_cured_compared_and_deleted(member, team, tmp_path, width):
    page, (model, inputs) = member, write_case(tmp_path, parse(FAULTY_FUSION), x=FAULTY_FUSION_INPUT)
    page.set_viewport_size({"width": WIDTHS[width], "height": 800})
    page.goto(f"{team.url}/jobs")
    drop(page, "h1", model, inputs)
    page.fill("[name=label]", label := f"fusion at {width}")
    page.get_by_role("button", name="Check").dblclick()
    expect(page.locator("#outputs td")).to_have_text(["y", "-20.6 dB off by up to 10", "identical"])
    expect(page.locator("#panel .regions > div")).to_contain_text(
        ["As written Div divide Mul multiply", "As deployed Div"], use_inner_text=True
    )
    expect(page.get_by_role("img", name="Heat map: 2 of 3 cells")).to_be_visible()
    assert page.evaluate(OUT_OF_SIGHT) == []
    click(page, "Run again with the cure")
    expect(page.locator("#verdict .badge")).to_have_text("pass")
    click(page, "Compare with the previous", "link")
    expect(page.locator("#facts .marked td")).to_have_text(["none", "--disable-optimizer DivMulFusion"])
    page.go_back()
    page.get_by_text("Delete…").click()
    click(page, "Delete the job")
    expect(page.locator("#history tr", has_text=label).locator(".badge")).to_have_text(["fail"])
    assert page.evaluate(OUT_OF_SIGHT) == []


def test_a_form_that_is_sent_twice_makes_one_job_and_a_changed_one_another(team):
    def send(label):
        parts = {"model": ("tiny.onnx", TINY.read_bytes()), "once": (None, "1"), "label": (None, label)}
        return team.request("POST", "/jobs", files=parts, allow_redirects=False).headers["location"]

    assert send("twice") == send("twice") != send("changed")


def test_a_job_that_ended_in_an_error_runs_again_with_changes_and_its_files(member, team):
    page, options = member, {"seed": 3, "shape": {"image": [1, 3, 16, 16]}, "memory_reuse": False, "min_snr": 0}
    page.goto(team.submit(against=TINY, options=json.dumps(options)).json()["page_url"])
    expect(page.locator("#state")).to_contain_text("Give shapes or input files, not both")
    click(page, "Run again", "link")
    expect(page.locator("[name=options]")).to_have_value("--no-memory-reuse --shape image=1x3x16x16 --seed 3")
    expect(page.get_by_label("Least SNR")).to_have_value("0.0")
    assert_fits(page)
    page.get_by_label("Same best classes").fill("0")
    click(page, "Check")
    expect(page.locator("label:has([name='option.top_k']) .problem")).to_contain_text("greater than 0")
    page.get_by_label("Same best classes").fill("1")
    page.fill("[name=options]", "--disable-optimiser X")
    click(page, "Check")
    expect(page.locator("#problem-options")).to_contain_text("--disable-optimizer")
    page.fill("[name=options]", "--disable-optimizer DivMulFusion")
    page.get_by_label("Optimization level").select_option("basic")
    page.get_by_label("Device").select_option("cpu")
    click(page, "Check")
    expect(page.locator("#setup")).to_contain_text("optimisation level basic, without DivMulFusion")
    order = team.record(page.url.rpartition("/")[2]).order
    assert [upload.name for upload in order.uploads] == ["tiny.onnx", "tiny.npz", "tiny.onnx"]
    assert (order.options.min_snr, order.options.top_k, order.options.device) == (0, 1, "cpu")


def test_a_refused_drop_changes_nothing_and_another_says_what_it_replaces(member, team, tmp_path):
    page, (model, inputs) = member, write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    page.goto(team.url)
    drop(page, "h1", TINY, TINY_INPUTS)
    drop(page, "h1", TINY, model, inputs)
    expect(page.locator("#drop-inputs .chosen")).to_have_text("tiny.npz Remove")
    drop(page, "h1", model, inputs)
    expect(page.locator("#drop-model .chosen")).to_have_text("model.onnx, in place of tiny.onnx Remove")
    expect(page.locator("#drop-inputs .chosen")).to_have_text("tiny.npz, inputs.npz Remove")
    page.locator("#drop-inputs").get_by_role("button", name="Remove").click()
    assert page.locator("[name=inputs]").evaluate("field => field.files.length") == 0


def test_the_history_keeps_up_and_remembers_ticks_across_its_pages(member, team):
    page, older = member, team.submit(label="older one").json()
    page.clock.install()
    page.goto(team.url)
    page.locator("#history tr", has_text="older one").get_by_role("checkbox").check()
    team.submit(label="newer <b>one")
    page.clock.run_for(2500)
    expect(page.locator("#history .label").first).to_have_text("newer <b>one")
    expect(page.locator("#history :checked")).to_have_value(older["id"])
    assert_fits(page)
    page.context.set_offline(True)
    page.clock.run_for(2500)
    expect(page.locator("#stale")).to_contain_text("out of reach")
    page.context.set_offline(False)
    click(page, "Workers", "link")
    team.submit(label="while away")
    page.go_back()
    expect(page.locator("#history .label").first).to_have_text("while away")
    page.goto(f"{team.url}/?query=newer")
    page.get_by_role("checkbox").check()
    click(page, "Compare the two")
    expect(page.locator(".columns a")).to_have_text(["older one", "newer <b>one"])


def test_a_lost_connection_is_told_and_the_job_can_then_be_cancelled(page, idle):
    job = idle.submit(wait=0).json()
    page.set_viewport_size({"width": WIDTHS["phone"], "height": 800})
    page.route("**/events", lambda route: route.abort())
    page.goto(job["page_url"])
    sign_in(page, "secret")
    expect(page.locator("#state")).to_contain_text("Connection lost")
    click(page, "Cancel")
    expect(page.locator("#state")).to_contain_text("Cancelled")
    expect(page.get_by_role("link", name="Run again")).to_be_visible()


def test_the_previous_job_is_never_an_unrelated_model_of_the_same_name(team, tmp_path):
    first = team.submit(shutil.copy(TINY, tmp_path / "net.onnx"), label="first version").json()
    onnx.save(parse(FAULTY_SUM), tmp_path / "net.onnx")
    stranger = team.submit(tmp_path / "net.onnx", []).json()
    second = team.submit(shutil.copy(TINY, tmp_path / "net.onnx")).json()
    assert team.get("/jobs/compare", params={"job": stranger["id"]}).status_code == 404
    assert first["id"] in team.get("/jobs/compare", params={"job": second["id"]}).text


def test_a_series_plots_its_losses_and_fails_what_is_worse_than_its_pinned_baseline(member, team, tmp_path):
    page, name, signature = member, "a/b & <c>?", "(float[8, 16] x) => (float[8, 16] y)"
    onnx.save(parse(f"{signature} {{ y = Tanh (x) }}"), original := tmp_path / "float.onnx")

    def version(step):
        body = "q = QuantizeLinear (x, step, zero)  d = DequantizeLinear (q, step, zero)  y = Tanh (d)"
        proto = parse(f"{signature} {{ {body} }}", step=np.float32(step), zero=np.int8(0))
        return write_case(tmp_path, proto, x=noise(8, 16))

    model, inputs = version(0.04)
    pinned = team.submit(model, [inputs], against=original, series=name, label="v1").json()
    page.goto(pinned["page_url"])
    expect(page.locator("#outputs th").nth(1)).to_have_text("As deployed against float.onnx")
    expect(page.locator("#loss-table tbody tr")).to_have_count(1)
    expect(page.locator("#measure")).to_have_value("loss")
    expect(page.locator("#plot")).to_contain_text("Agreement with the original so far")
    assert_fits(page)
    click(page, "Pin as baseline")
    expect(page.locator("#baseline")).to_contain_text("(v1)")
    assert team.request("DELETE", f"/api/v1/jobs/{pinned['id']}").status_code == 409

    flags = "--against", original, "--server", team.url, "--series", name, "--markdown", tmp_path / "comment.md"
    assert nodewise("check", *version(0.08), *flags, NODEWISE_TOKEN="sesame").returncode == 1
    assert "is farther from float.onnx" in (tmp_path / "comment.md").read_text().split("**Summary")[0]
    worse, _ = jobs(team, series=name)
    click(page, "Series", "link")
    click(page, name, "link")
    expect(page.locator("#trend .mark")).to_have_text(["●", "✕"])
    higher, lower = (mark.bounding_box()["y"] for mark in page.locator("#trend .mark").all())
    assert higher + 50 < lower
    assert_fits(page)

    assert team.request("PUT", f"/api/v1/jobs/{worse['id']}/pin").json()["pinned"]
    assert team.submit(model, [inputs], against=original, series=name).json()["verdict"] == "pass"
    (own := tmp_path / "v1.json").write_bytes(team.get(pinned["report_url"]).content)
    assert team.submit(model, [inputs], against=original, series=name, baseline=own).json()["verdict"] == "fail"
    assert team.request("DELETE", f"/api/v1/jobs/{pinned['id']}").status_code == 204


def test_a_failing_report_has_a_button_that_gives_a_repaired_model(member, team, tmp_path):
    page, (model, inputs) = member, write_case(tmp_path, parse(FAULTY_FUSION), x=FAULTY_FUSION_INPUT)
    page.goto(team.submit(model, [inputs]).json()["page_url"])
    click(page, "Repair the model")
    expect(page.locator("#verdict .badge")).to_have_text("pass")
    expect(page.locator("#edits td").first).to_contain_text("from the optimiser")
    assert_fits(page)
    with page.expect_download() as download:
        click(page, "Download the repaired model", "link")
    assert download.value.suggested_filename == "model_fixed.onnx"
    assert team.submit(download.value.path(), [inputs]).json()["verdict"] == "pass"


def test_a_repair_by_rest_gives_external_data_in_a_zip(team, tmp_path):
    _, inputs = write_case(tmp_path, proto := parse(FAULTY_FUSION, unused=noise(64, 64)), x=FAULTY_FUSION_INPUT)
    (tmp_path / "parts").mkdir()
    onnx.save(proto, tmp_path / "parts" / "m.onnx", save_as_external_data=True, location="weights")
    shutil.make_archive(tmp_path / "a b", "zip", tmp_path / "parts")
    failed = team.submit(tmp_path / "a b.zip", [inputs], series="nightly repair").json()
    assert (failed["verdict"], team.get(f"/api/v1/jobs/{failed['id']}/fixed").status_code) == ("fail", 404)
    job = team.request("POST", f"/api/v1/jobs/{failed['id']}/fix", params={"wait": 60}).json()
    assert (job["verdict"], job["series"]) == ("pass", None)
    assert team.get(job["report_url"]).json()["repair"]["written"] == ["a_b_fixed.onnx", "a_b_fixed.onnx.data"]
    (tmp_path / "fixed.zip").write_bytes(team.get(job["fixed_url"]).content)
    assert team.submit(tmp_path / "fixed.zip", [inputs]).json()["verdict"] == "pass"
