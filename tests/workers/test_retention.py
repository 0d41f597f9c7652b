from datetime import timedelta

import pytest

from nodewise.workers.files import FileStore
from nodewise.workers.jobs import Order, Upload
from nodewise.workers.retention import tidy
from nodewise.workers.settings import Settings

AT_ONCE = timedelta(seconds=-1)
A_MOMENT_IN_DAYS = 1e-10


@pytest.fixture
def files(tmp_path):
    (files := FileStore(tmp_path)).mark_as_served()
    return files


def submit(store, files, content, **fields):
    return store.submit(Order(model=Upload(name="m", sha256=files.add([content])), **fields), "http://localhost/")


def done(store, files, content, report="{}", bundle=None, **fields):
    job = submit(store, files, content, **fields)
    store.finish(store.claim(), report, state="done", bundle_sha256=bundle)
    return store.get(job.id)


def test_nothing_is_removed_by_default_but_what_a_killed_process_was_writing(store, files, tmp_path):
    job, stray = done(store, files, b"model"), files.add([b"stray"])
    (tmp_path / "files/incoming-half").touch()
    tidy(store, files, Settings(), AT_ONCE)
    assert store.history(9) == [job]
    assert {path.name for path in (tmp_path / "files").iterdir()} == job.files | {stray}


def test_old_jobs_go_with_the_files_that_no_other_job_needs(store, files):
    old = [done(store, files, b"shared"), done(store, files, b"own", bundle=files.add([b"bundle"]))]
    unannounced = done(store, files, b"webhook", webhook_url="https://ci.example/hook")
    queued = submit(store, files, b"shared")
    tidy(store, files, Settings(retention_days=1), AT_ONCE)
    assert (len(store.history(9)), len(files.sizes())) == (4, 4)
    files.add([b"stray"])
    tidy(store, files, Settings(retention_days=A_MOMENT_IN_DAYS), AT_ONCE)
    assert (store.history(9), store.report(old[0].id)) == ([queued, unannounced], None)
    assert set(files.sizes()) == queued.files | unannounced.files


def test_the_oldest_jobs_go_until_files_and_reports_fit(store, files):
    jobs = [done(store, files, letter * 100, "r" * 50) for letter in (b"a", b"b", b"c", b"c")]
    three_jobs = 200 + 3 * store.report_bytes(jobs[0].id)
    tidy(store, files, Settings(retention_bytes=three_jobs), AT_ONCE)
    assert (store.history(9), len(files.sizes())) == (jobs[:0:-1], 2)
    tidy(store, files, Settings(retention_bytes=three_jobs - 1), AT_ONCE)
    assert (store.history(9), len(files.sizes())) == (jobs[:1:-1], 1)


def test_what_was_used_just_now_is_spared(store, files):
    job, unnamed = done(store, files, b"model"), files.add([b"sent ahead of its job"])
    tidy(store, files, Settings(retention_bytes=1, retention_days=A_MOMENT_IN_DAYS))
    assert (store.history(9), set(files.sizes())) == ([job], job.files | {unnamed})


def test_a_deleted_jobs_file_is_spared_while_it_is_reserved_and_goes_if_no_job_comes_of_that(store, files):
    job = done(store, files, b"model")
    with store.uses.reservation() as reservation:
        reservation.named(*job.files)
        files.add([b"of a request that is refused"], reserve=reservation.brought)
        store.delete(job.id)
        tidy(store, files, Settings())
        assert len(files.sizes()) == 2
    tidy(store, files, Settings())
    assert (files.sizes(), store.uses.released()) == ({}, set())


def test_a_job_that_is_deleted_as_it_ends_takes_what_its_worker_made(store, files):
    submit(store, files, b"model")
    with store.uses.reservation((job := store.claim()).attempt_id) as reservation:
        store.finish(job, "{}", state="done", bundle_sha256=files.add([b"bundle"], reserve=reservation.brought))
        store.delete(job.id)
        tidy(store, files, Settings())
        assert files.sizes() == {}


def test_a_worker_with_a_disk_of_its_own_drops_its_copy_of_a_deleted_jobs_file(store, files, tmp_path):
    deleted, kept, copies = done(store, files, b"deleted"), done(store, files, b"kept"), FileStore(tmp_path / "worker")
    copies.add([b"deleted"]), copies.add([b"kept"])
    store.delete(deleted.id)
    for disk in (copies, files):
        tidy(store, disk, Settings())
        assert set(disk.sizes()) == kept.files


def test_a_pinned_baseline_stays_with_its_files_until_another_is_pinned(store, files):
    settings, (first, _) = Settings(retention_bytes=1), [done(store, files, text, series="s") for text in (b"1", b"2")]
    store.series.pin(first)
    tidy(store, files, settings, AT_ONCE)
    assert ([job.id for job in store.history(9, series="s")], set(files.sizes())) == ([first.id], first.files)
    store.series.pin(third := done(store, files, b"3", series="s"))
    tidy(store, files, settings, AT_ONCE)
    assert ([job.id for job in store.history(9)], store.series.baseline_id("s")) == ([third.id], third.id)
    store.series.unpin(third.id)
    tidy(store, files, settings, AT_ONCE)
    assert (store.series.names(), store.series.baseline_id("s")) == ([], None)
