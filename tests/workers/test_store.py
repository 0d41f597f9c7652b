"""The job record, on a real Redis."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from nodewise.workers.jobs import Order, Progress, Upload
from nodewise.workers.once import KeyReused, Once
from nodewise.workers.store import MAX_ATTEMPTS, PAGE, JobStore

ORDER = Order(model=Upload(name="m.onnx", sha256="0" * 64), webhook_url="https://ci.example/hook")
ONCE = Once("Idempotency-Key", "key", timedelta(days=1))
SITE = "http://localhost/"


@pytest.fixture
def short_lease(url):
    """A store whose leases have run out as soon as they are given."""
    return JobStore(url, lease_seconds=0)


def test_each_job_is_claimed_once_and_the_oldest_first(store):
    ids = [store.submit(ORDER, SITE).id for _ in range(20)]
    assert store.claim().id == ids[0]
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: store.claim(), range(30)))
    assert sorted(claim.id for claim in claims if claim) == sorted(ids[1:])


def test_a_live_lease_is_left_alone(store):
    store.submit(ORDER, SITE)
    claim = store.claim()
    store.requeue_expired()
    assert store.claim() is None
    assert store.renew(claim, Progress(done=1, total=2))
    assert store.get(claim.id).progress.done == 1


def test_an_expired_lease_requeues_the_job_and_shuts_out_the_old_attempt(store, short_lease):
    store.submit(ORDER, SITE)
    first = short_lease.claim()
    store.requeue_expired()
    assert store.unannounced() == 1
    second = store.claim()
    assert (second.id, second.attempt) == (first.id, 2)
    assert not store.renew(first, Progress())
    assert not store.finish(first, "stale", state="done", verdict="pass")
    assert store.finish(second, "fresh", state="done", verdict="fail")
    assert not store.finish(second, "again", state="done", verdict="pass")
    assert (store.get(first.id).verdict, store.report(first.id)) == ("fail", "fresh")


def test_a_job_that_keeps_losing_its_worker_ends_with_an_error_and_a_webhook(store, short_lease):
    job = store.submit(ORDER, SITE)
    for _ in range(MAX_ATTEMPTS):
        assert short_lease.claim()
        store.requeue_expired()
    assert (store.get(job.id).error_code, store.claim()) == ("worker_lost", None)
    assert store.claim_delivery(timedelta(minutes=1)).id == job.id


def test_a_cancelled_job_stays_cancelled(store):
    queued, running = store.submit(ORDER, SITE), store.submit(ORDER, SITE)
    store.cancel(queued.id)
    claim = store.claim()
    assert store.cancel(running.id).id == claim.id
    assert not store.finish(claim, "late", state="done")
    assert (store.get(claim.id).state, store.report(claim.id)) == ("cancelled", None)


def test_a_webhook_stays_in_the_outbox_until_it_is_settled(store):
    store.cancel(store.submit(ORDER, SITE).id)
    assert store.claim_delivery(timedelta(0)).delivery.attempts == 1  # This sender dies.
    job = store.claim_delivery(timedelta(minutes=1))
    assert (job.delivery.attempts, store.claim_delivery(timedelta(0))) == (2, None)
    store.settle_delivery(job.id, None)
    assert (store.get(job.id).delivery.state, store.get(job.id).deliver_at) == ("delivered", None)


def test_one_idempotency_key_makes_one_job_even_in_a_race(store):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: store.submit(ORDER, SITE, ONCE).id, range(16)))
    assert len(ids) == len(store.history(10)) == 1
    with pytest.raises(KeyReused):
        store.submit(ORDER.model_copy(update={"label": "other"}), SITE, ONCE)


def test_a_job_that_is_released_is_not_held_to_have_lost_its_worker(store):
    job = store.submit(ORDER, SITE)
    for _ in range(MAX_ATTEMPTS + 1):
        assert store.release(claim := store.claim())
    assert (store.get(job.id).state, store.finish(claim, "late", state="done")) == ("queued", False)


def test_a_successor_takes_only_the_job_of_the_worker_that_it_replaces(store):
    ids = [store.submit(ORDER, SITE).id for _ in range(2)]
    store.claim("dead"), store.claim("living")
    store.requeue_held_by("dead")
    assert [store.get(job_id).state for job_id in ids] == ["queued", "running"]


def test_a_search_reaches_jobs_beyond_the_first_page(store):
    wanted = store.submit(ORDER.model_copy(update={"label": "needle"}), SITE)
    for _ in range(PAGE):
        store.submit(ORDER, SITE)
    assert (store.history(5, query="needle"), len(store.history(2 * PAGE))) == ([wanted], PAGE + 1)
