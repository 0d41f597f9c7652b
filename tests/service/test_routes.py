import hashlib
import json
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from tests.support.models import CNTK, FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, parse, write_case
from tests.support.service import NODEWISE, PATIENCE_SECONDS

JOBS = "/api/v1/jobs"


def test_a_job_is_accepted_at_once_and_followed_to_its_report(service):
    answer = service.submit(wait=0, label="nightly")
    assert (answer.status_code, answer.json()["state"], answer.json()["report_url"]) == (202, "queued", None)
    job = service.get(answer.headers["Location"], params={"wait": PATIENCE_SECONDS}).json()
    assert (job["state"], job["verdict"], job["label"], job["error"]) == ("done", "pass", "nightly", None)
    report = service.get(job["report_url"]).json()
    assert report["model"] == {
        "name": "tiny.onnx",
        "format": "onnx",
        "sha256": hashlib.sha256(TINY.read_bytes()).hexdigest(),
    }
    assert (report["schema"], [node["status"] for node in report["nodes"]]) == (1, ["ok"] * 6)
    assert report["summary"] in service.get(job["report_url"] + ".html").text
    assert service.get(f"{JOBS}/{job['id']}/model.onnx").status_code == 404


def test_a_faulty_kernel_fails_the_job_and_is_named(service, tmp_path):
    model, inputs = write_case(tmp_path, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    answer = service.submit(model, [inputs])
    assert (answer.status_code, answer.json()["verdict"]) == (200, "fail")
    assert [finding["nodes"] for finding in service.get(answer.json()["report_url"]).json()["findings"]] == [["total"]]
    base = f"{JOBS}/{answer.json()['id']}"
    failed = ElementTree.fromstring(service.get(f"{base}/junit.xml").content).findall(".//testcase[failure]")
    assert any("total" in case.get("name") for case in failed)
    assert "total" in service.get(f"{base}/report.md").text


def test_a_cntk_model_comes_back_as_onnx_with_its_names(service):
    case = CNTK / "convnet"
    job = service.submit(case / "model.cntk", [case / "inputs.npz"], expected=case / "expected.npz").json()
    report = service.get(job["report_url"]).json()
    converted = onnx.load_from_string(service.get(f"{JOBS}/{job['id']}/model.onnx").content)
    assert (job["verdict"], len(report["expected"])) == ("pass", 1)
    assert [node.name for node in converted.graph.node] == [node["name"] for node in report["nodes"]]
    assert {"image", "conv1", "pool1", "probabilities"} <= {
        n["target"] for n in report["names"] if n["label"] == n["target"]
    }


def test_options_reach_the_engine(service):
    job = service.submit(inputs=[], options=json.dumps({"shape": {"image": [3, 3, 16, 16]}, "atol": 0})).json()
    assert job["verdict"] == "fail"
    assert "float32[3, 3, 16, 16]" in service.get(job["report_url"]).json()["remarks"][0]


def test_a_bad_file_ends_its_job_with_the_message_that_check_prints(service):
    job = service.submit(inputs=[TINY]).json()
    printed = subprocess.run([*NODEWISE, "check", TINY, TINY], capture_output=True, text=True).stderr
    assert (job["state"], job["verdict"], f"nodewise: {job['error']}\n") == ("error", None, printed)
    assert service.get(f"{JOBS}/{job['id']}/report").status_code == 409


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"options": "{"}, "options: Invalid JSON"),
        ({"options": '{"rtoll": 1}'}, "options.rtoll: There is no such option"),
        ({"options": '{"device": "tpu"}'}, "options.device"),
        ({"input": TINY_INPUTS}, "input: There is no such field"),
        ({"model": "tiny.onnx"}, "model: It must be a file"),
        ({"against": f"sha256:{'0' * 64}/old.onnx"}, "against: The service holds no file"),
        ({"label": "x" * 201}, "label"),
    ],
)
def test_a_wrong_request_is_refused_with_its_cause(service, fields, detail):
    answer = service.submit(**fields)
    assert (answer.status_code, answer.json()["detail"][: len(detail)]) == (422, detail)


def test_a_repeated_idempotency_key_gives_the_same_job(service):
    first, second = (service.submit(headers={"Idempotency-Key": "build-7"}).json() for _ in range(2))
    assert first["id"] == second["id"]
    assert service.submit(headers={"Idempotency-Key": "build-7"}, label="other").status_code == 409


def test_the_list_is_paged_newest_first(service):
    ids = [service.submit().json()["id"] for _ in range(3)]
    first = service.get(JOBS, params={"limit": 2}).json()
    assert [job["id"] for job in first["jobs"]] == ids[:0:-1]
    assert service.get(first["next"]).json()["jobs"][0]["id"] == ids[0]


def test_the_list_is_searched_by_label_model_and_verdict(service):
    good, bad = (service.submit(model, label="Needle Größe").json()["id"] for model in (TINY, TINY_INPUTS))

    def found(**params):
        return [job["id"] for job in service.get(JOBS, params=params).json()["jobs"]]

    assert found(query="größe NEEDLE") == [bad, good]
    assert found(query="needle tiny.onnx") == found(query="needle", verdict="pass") == [good]
    assert (found(query="needle", verdict="error"), found(query="needle", verdict="fail")) == ([bad], [])


def test_a_file_that_the_service_holds_is_named_by_its_hash(service):
    service.submit()
    model, inputs = (f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}/" for path in (TINY, TINY_INPUTS))
    name = 'a/"größe"\n.onnx'
    job = service.submit(model + name, [inputs + "in.npz"]).json()
    assert (job["verdict"], job["model"]["name"]) == ("pass", name)


def test_a_tensors_name_in_a_file_name_keeps_its_slashes(service):
    files = {"model": ("folder/m.onnx", TINY.read_bytes()), "inputs": ("/a/b=x.npy", b"no tensor")}
    job = service.request("POST", JOBS, params={"wait": PATIENCE_SECONDS}, files=files).json()
    order = service.record(job["id"]).order
    assert [upload.name for upload in order.uploads] == ["m.onnx", "/a/b=x.npy"]


def test_deleting_an_ended_job_removes_it_and_its_report(service):
    job = service.submit().json()
    assert service.request("DELETE", f"{JOBS}/{job['id']}").status_code == 204
    for path in ("", "/report", "/events"):
        assert service.get(f"{JOBS}/{job['id']}{path}").json() == {"detail": "There is no such job."}


def test_events_follow_a_job_to_its_end(service):
    lines = service.get(f"{JOBS}/{service.submit(wait=0).json()['id']}/events").text.splitlines()
    assert [line for line in lines if line.startswith("event:")][-1] == "event: ended"
    last = json.loads([line for line in lines if line.startswith("data:")][-1].removeprefix("data:"))
    assert (last["verdict"], last["progress"]) == ("pass", {"done": 6, "total": 6})


def test_files_are_stored_under_their_own_hash_only(service):
    data = b"weights" * 100_000
    path = f"/api/v1/files/{hashlib.sha256(data).hexdigest()}"
    assert service.request("PUT", path, data=data[1:]).status_code == 422
    assert service.request("HEAD", path).status_code == 404
    assert service.request("PUT", path, data=iter([data[:9], data[9:]])).status_code == 201
    assert (service.request("HEAD", path).status_code, service.get(path).content) == (200, data)
    assert service.get("/api/v1/files/lock").status_code == 422
    assert not list(service.data.glob("files/incoming-*"))


def test_the_schema_and_the_health_check_answer(service):
    assert service.get("/healthz").json() == {"status": "ok"}
    schema = service.get("/openapi.json").json()
    assert "verdict" in schema["components"]["schemas"]["Report"]["properties"]


def test_metrics_count_each_ended_job_once_and_outlast_its_deletion(service):
    before = service.metrics()
    service.submit(TINY_INPUTS)
    service.request("DELETE", f"{JOBS}/{service.submit().json()['id']}")
    after = service.metrics()
    grown = {name.removeprefix("nodewise_"): after[name] - before[name] for name in after}
    assert [grown[f"jobs_ended_total {outcome}"] for outcome in ("pass", "fail", "error")] == [1, 0, 1]
    assert (grown["job_seconds_count"], grown["jobs_stored"], after["nodewise_workers"]) == (2, 1, 1)
    assert grown["job_seconds_sum"] > 0


def test_without_a_token_only_local_pages_and_names_are_served(service):
    assert service.submit(headers={"Origin": "https://elsewhere.example"}).status_code == 403
    for host in ("elsewhere.example", "else_where!.example", "localhost.example", "[oops"):
        assert service.get(JOBS, headers={"Host": host}).status_code == 403
    assert service.submit(headers={"Origin": "null"}).status_code == 403
    assert service.submit(headers={"Origin": service.url}).status_code == 200


def test_a_token_guards_everything_but_the_health_check(idle):
    assert idle.submit(wait=0).status_code == 202
    assert idle.submit(wait=0, label="x" * (1 << 20)).status_code == 413
    assert "NODEWISE_WEBHOOK_SECRET" in idle.submit(webhook_url="https://ci.example/").json()["detail"]
    assert idle.hook("msg", model="https://ci.example/m.onnx").status_code == 403
    with closing(HTTPConnection(idle.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)) as unfinished:
        unfinished.request("POST", JOBS, headers={"Content-Length": "9000"})  # The body is never sent.
        assert unfinished.getresponse().status == 401
    for wrong in (None, "Bearer", "Bearer secre", "Basic secret"):
        headers = {"Authorization": wrong, "Cookie": "nodewise=secret"}
        assert idle.submit(wait=0, headers=headers).status_code == 401
        for path in (
            "/",
            JOBS,
            "/openapi.json",
            "/metrics",
            "/workers",
            "/api/v1/workers",
            "/healthz%3F",
            f"/api/v1/files/{'0' * 64}",
        ):
            assert idle.get(path, headers=headers).status_code == 401
        assert idle.get("/healthz", headers=headers).ok


def test_an_equals_sign_in_an_uploads_name_is_a_key_only_if_the_model_has_such_a_tensor(service, tmp_path):
    def saved(name, *values):
        np.save(tmp_path / name, np.float32(values))
        return tmp_path / name

    proto = parse("(float[2] x, float[2] mask) => (float[2] y) { y = Mul (x, mask) }", mask=np.ones(2, "float32"))
    model, plain = write_case(tmp_path, proto)[0], saved("lr=0.1.npy", 1, 2)
    assert service.submit(model, [plain], expected=saved("lr=0.2.npy", 1, 2)).json()["verdict"] == "pass"
    assert service.submit(model, [plain], expected=saved("lr=0.3.npy", 1, 5)).json()["verdict"] == "fail"
    keyed = [saved("split=val.npy", 1, 2), saved("mask=0.npy", 0, 3)]
    assert service.submit(model, keyed, expected=saved("y=a.npy", 0, 6)).json()["verdict"] == "pass"
    assert 'Did you mean "mask"' in service.submit(model, [plain, saved("Maks=0.npy", 0, 3)]).json()["error"]
