"""A data folder of version 1, as Redis 7.0 wrote it. Never renew it: every later release must open it as it is."""

import shutil
import stat

import pytest

from tests.support.models import ROOT
from tests.support.service import PATIENCE_SECONDS, Service, need_program

FOLDER = ROOT / "tests/fixtures/data-v1"
ENDED = {"passed": "pass", "failed": "fail", "wrong file": "error", "cancelled": "cancelled"}


def jobs_by_label(service):
    jobs = {job["label"]: job for job in service.get("/api/v1/jobs").json()["jobs"]}
    assert {label: jobs[label]["verdict"] or jobs[label]["state"] for label in ENDED} == ENDED
    return jobs


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "data")


def test_its_reports_open_in_every_form_and_its_unended_jobs_run(data):
    need_program("redis-server", "valkey-server")
    with Service(data) as service:
        jobs = jobs_by_label(service)
        failed = jobs["failed"]
        assert service.get(failed["report_url"]).json()["findings"][0]["nodes"] == ["total"]
        for name in ("report.html", "report.md", "junit.xml"):
            answer = service.get(f"/api/v1/jobs/{failed['id']}/{name}")
            assert (answer.status_code, b"total" in answer.content) == (200, True), name
        assert service.get(f"/api/v1/jobs/{failed['id']}/bundle.zip").content.startswith(b"PK")
        assert all(service.get(job["page_url"]).ok for job in jobs.values())
        assert [entry["status"] for entry in jobs["passed"]["webhook"]["log"]] == [204]
        for label in ("running", "queued"):
            assert service.job(jobs[label]["id"], wait=PATIENCE_SECONDS)["verdict"] == "pass"
        found = service.get("/api/v1/jobs", params={"query": "ail ONNX", "verdict": "fail"}).json()["jobs"]
        assert [job["id"] for job in found] == [failed["id"]]
        assert [stat.S_IMODE((data / name).stat().st_mode) for name in ("files", "redis")] == [0o700] * 2
        own = service.record(failed["id"]).files
        for label in ("failed", "passed"):
            service.request("DELETE", f"/api/v1/jobs/{jobs[label]['id']}")
        assert {path.name for path in data.glob("files/*")} == {path.name for path in FOLDER.glob("files/*")} - own


def test_the_embedded_server_opens_it_too(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(data))
        service = Service(data, "--workers", "0")
    with service:
        assert (len(jobs_by_label(service)), len(service.pids("valkey-server"))) == (6, 1)
