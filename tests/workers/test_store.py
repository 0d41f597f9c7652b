"""The job record, on a real Redis."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from nodewise.engine.errors import InputError
from nodewise.workers.jobs import Order, Progress, Upload
from nodewise.workers.offers import Need
from nodewise.workers.once import KeyReused, Once
from nodewise.workers.options import JobOptions
from nodewise.workers.store import MAX_ATTEMPTS, PAGE, JobStore, keys, search
from nodewise.workers.store.upgrade import upgrade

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
    assert store.unannounced(Need(), workers=2) == 1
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
    assert store.outbox.claim(ORDER.receiver, timedelta(minutes=1)).id == job.id


def test_a_cancelled_job_stays_cancelled(store):
    queued, running = store.submit(ORDER, SITE), store.submit(ORDER, SITE)
    store.cancel(queued.id)
    claim = store.claim()
    assert store.cancel(running.id).id == claim.id
    assert not store.finish(claim, "late", state="done")
    assert (store.get(claim.id).state, store.report(claim.id)) == ("cancelled", None)


def test_a_webhook_stays_in_the_outbox_until_it_is_settled(store):
    store.cancel(store.submit(ORDER, SITE).id)
    assert store.outbox.claim(ORDER.receiver, timedelta(0)).delivery.attempts == 1  # This sender dies.
    job = store.outbox.claim(ORDER.receiver, timedelta(minutes=1))
    assert (job.delivery.attempts, store.outbox.claim(ORDER.receiver, timedelta(0))) == (2, None)
    store.outbox.settle(job.id, None)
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


def test_a_search_finds_just_what_reading_every_job_would(store, monkeypatch):
    monkeypatch.setattr(search, "PAGE_JOBS", 7)
    monkeypatch.setattr(search, "PAGES_AT_ONCE", 3)
    chance = random.Random(0)
    words = ["pass", "DONE", "Größe", "STRASSE", "straße", "a\nB", "12", "B", "\nC queued", "%[.", "名", ""]
    for _ in range(80):
        job = store.submit(ORDER.model_copy(update={"label": " ".join(chance.sample(words, 2))}), SITE)
        if chance.random() < 0.7:
            store.finish(store.claim(), state="done", verdict=chance.choice(["pass", "fail", "incomplete"]))
        if chance.random() < 0.3:
            store.cancel(job.id), store.delete(job.id)
    jobs, found = list(store.newest_first()), 0
    for _ in range(150):
        query = " ".join(word[chance.randrange(2) :] for word in chance.sample(words, chance.randrange(3)))
        before, verdict = chance.choice([None, 0, 14, 50]), chance.choice([None, None, "pass", "done", "queued", "12"])
        wanted = [job for job in jobs if job.matches(query, verdict) and (before is None or job.number < before)]
        assert store.history(99, before, query, verdict) == wanted
        found += len(wanted)
    assert found > 300


def test_a_report_is_stored_compressed(store):
    report = json.dumps({"nodes": [{"name": f"größe/{number}", "status": "ok"} for number in range(1000)]})
    store.submit(ORDER, SITE)
    store.finish(job := store.claim(), report, state="done")
    assert (store.report(job.id), store.report_bytes(job.id) < len(report) / 10) == (report, True)


def test_an_upgrade_builds_the_very_indexes_that_are_kept_and_may_run_again(store):
    def indexes():
        sets = {key: redis.zrange(key, 0, -1, withscores=True) for key in redis.scan_iter(_type="zset")}
        return sets, sorted(redis.get(keys.search_page(0)).split("\n"))

    redis = store.redis
    for device in ("cpu", "cpu", "cpu", "cuda"):
        store.submit(ORDER.model_copy(update={"options": JobOptions(device=device)}), SITE)
    store.finish(store.claim(), state="done", verdict="pass"), store.claim()
    kept = indexes()
    redis.delete(keys.search_page(0), *kept[0].keys() - {keys.HISTORY, keys.QUEUE, keys.LEASES, keys.OUTBOX})
    for _ in range(2):
        redis.delete(keys.LAYOUT)
        upgrade(redis)
        assert indexes() == kept
    redis.incr(keys.LAYOUT)
    with pytest.raises(InputError, match="newer release"):
        upgrade(redis)
