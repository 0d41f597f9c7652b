"""Workers say what they offer, and each job goes to one that fits."""

import json
import sys
from datetime import timedelta

import onnxruntime
import pytest

from nodewise.workers import broker
from nodewise.workers.jobs import Order, Upload
from nodewise.workers.offers import Installed, Interpreters, Need, Offer
from nodewise.workers.options import JobOptions
from nodewise.workers.settings import Settings
from nodewise.workers.store.roster import claimable, refusal
from nodewise.workers.sweep import Sweep
from tests.support.command import nodewise
from tests.support.models import TINY
from tests.support.service import PATIENCE_SECONDS, Service, eventually

CPU, GPU = Offer("cpu", version="1.32.0"), Offer("cuda", version="1.3.1")
CUDA = Need(cuda=True)
# It has no other runtime and needs no GPU: only its word differs.
BOASTER = """
from nodewise.service.cli import main
from nodewise.workers import main as worker, offers

worker.offer_of = lambda child: offers.Offer("cuda", version="9.9.1")
main()
"""


def submit(store, **options):
    return store.submit(Order(model=Upload(name="m", sha256="0" * 64), options=JobOptions(**options)), "/").id


def enter(store, name, state, offer):
    store.roster.enter(name, host="here", nodewise="1", state=state, offer=offer)


def test_a_worker_takes_the_oldest_job_that_it_can_do(store):
    asked = [{"device": "cuda"}, {"runtime_version": "1.3"}, {"device": "cpu"}, {"runtime_version": "1.32"}, {}]
    ids = [submit(store, **options) for options in asked]
    assert store.claim("cpu", CPU.meets).id == ids[2]
    assert [job.id for job in iter(lambda: store.claim("gpu", GPU.meets), None)] == [ids[0], ids[1], ids[4]]
    assert (store.claim("cpu", CPU.meets).id, store.needs()) == (ids[3], [])


@pytest.mark.parametrize(
    ("workers", "need", "code"),
    [
        ([], CUDA, None),
        ([("away", CPU)], CUDA, None),
        ([("ready", CPU)], CUDA, "no_gpu"),
        ([("ready", CPU), ("starting", None)], CUDA, None),
        ([("ready", CPU), ("away", None)], CUDA, "no_gpu"),
        ([("ready", CPU), ("away", GPU)], CUDA, None),
        ([("ready", CPU), ("ready", GPU)], Need(cuda=True, version="1.32"), "no_runtime"),
        ([("ready", CPU)], Need(version="1.3"), "no_runtime"),
        ([("ready", Offer())], Need(), None),
    ],
)
def test_only_what_no_worker_is_known_or_about_to_offer_is_refused(store, workers, need, code):
    for number, (state, offer) in enumerate(workers):
        enter(store, str(number), state, offer)
    assert getattr(refusal(need, store.roster.workers()), "code", None) == code


@pytest.mark.parametrize(
    ("state", "offer", "takes"), [("ready", CPU, False), ("away", CPU, True), ("ready", Offer(), True)]
)
def test_a_worker_whose_runtime_does_not_load_leaves_jobs_to_a_sound_one(store, state, offer, takes):
    broken = Offer(trouble="onnxruntime does not load.")
    enter(store, "broken", "ready", broken), enter(store, "other", state, offer), submit(store)
    assert bool(store.claim("broken", claimable(broken, store.roster.workers()))) == takes


def test_a_job_waits_for_a_worker_that_is_away_until_that_is_given_up(store, url):
    enter(store, "cpu", "ready", CPU), enter(store, "gpu", "away", GPU)
    job_id, settings = submit(store, device="cuda"), Settings(lease_seconds=1, worker_absence_seconds=1.3)
    sweep = Sweep(store, broker.celery_app(url), settings)
    job = eventually(lambda: sweep() or (store.get(job_id).ended and store.get(job_id)))
    assert (job.error_code, [worker.name for worker in store.roster.workers()]) == ("no_gpu", ["cpu"])
    assert job.ended_at - job.created_at > timedelta(seconds=1.3)


def test_jobs_wait_for_the_first_worker_and_then_go_to_one_that_fits(tmp_path, monkeypatch):
    def asking(wait=PATIENCE_SECONDS, **options):
        return service.submit(wait=wait, options=json.dumps(options))

    def workers():
        return service.get("/api/v1/workers").json()["workers"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Service(tmp_path, "--workers", "0", lease_seconds=1) as service:
        early = [asking(0, device=device).json()["id"] for device in ("cuda", "auto")]
        with service.worker():
            ends = [service.job(job_id, wait=PATIENCE_SECONDS) for job_id in early]
            assert [(job["error_code"], job["verdict"]) for job in ends] == [("no_gpu", None), (None, "pass")]
            (first,) = workers()
            offered = {"device": "cpu", "runtime": "onnxruntime", "version": onnxruntime.__version__, "trouble": ""}
            assert [other["runtime"] for other in first["offer"].pop("others")] == ["openvino"]
            assert first["offer"] == offered
            assert asking(runtime_version=onnxruntime.__version__).json()["verdict"] == "pass"
            refused = asking(runtime_version="9.9")
            assert (refused.status_code, f"{onnxruntime.__version__} on cpu" in refused.text) == (422, True)
            done = nodewise("check", TINY, "--device", "cuda", "--server", service.url)
            assert (done.returncode, "no worker has a usable GPU" in done.stderr) == (2, True)
            with service.worker(BOASTER):
                (second,) = eventually(lambda: [w for w in workers() if w["offer"] and w["name"] != first["name"]])
                for options in ({"runtime_version": "9.9"}, {"device": "cuda"}) * 2:
                    assert service.record(asking(**options).json()["id"]).worker == second["name"]
            assert {w["name"]: w["state"] for w in workers()} == {first["name"]: "ready", second["name"]: "away"}
            waiting = asking(0, device="cuda").json()["id"]
            assert (asking().json()["verdict"], service.job(waiting)["state"]) == ("pass", "queued")


def test_a_local_check_holds_to_the_version_too():
    right, wrong = (nodewise("check", TINY, "--runtime-version", v) for v in (onnxruntime.__version__, "9.9"))
    assert (right.returncode, wrong.returncode, onnxruntime.__version__ in wrong.stderr) == (0, 2, True)


def test_a_listed_interpreter_is_offered_by_version_and_one_with_no_runtime_is_not(caplog):
    found = Interpreters.found(Offer(version="9.9.1"), ["/no/such/python", sys.executable])
    assert found.pythons[Installed("onnxruntime", onnxruntime.__version__)] == sys.executable
    assert "/no/such/python is no Python interpreter" in caplog.text
    jobs = [{}, {"runtime_version": "9"}, {"runtime_version": onnxruntime.__version__}, {"runtime": "openvino"}]
    assert [found.python_for(JobOptions(**job).need) for job in jobs] == [None, None, sys.executable, None]
