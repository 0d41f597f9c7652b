"""A Redis of the operator's own: with TLS and a password, badly set up, full, or behind a network that drops."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from kombu.exceptions import OperationalError

from nodewise.engine.errors import InputError
from nodewise.service import supervisor
from nodewise.workers import broker
from nodewise.workers.jobs import Order, Upload
from nodewise.workers.offers import Need
from nodewise.workers.store import JobStore, keys
from nodewise.workers.store.connection import connect, hazards
from tests.support.network import free_port, relay
from tests.support.service import PATIENCE_SECONDS, SECRET, Service, eventually, need_program

PASSWORD = "open;sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory, certificates):
    folder, port, tls_port = tmp_path_factory.mktemp("outside"), free_port(), free_port()
    settings = f"""--bind 127.0.0.1 --port {port} --unixsocket {folder}/socket --requirepass {PASSWORD}
        --tls-port {tls_port} --tls-cert-file {certificates.server} --tls-key-file {certificates.key}
        --tls-auth-clients no --dir {folder} --loglevel warning"""
    with subprocess.Popen([need_program("redis-server"), *settings.split(), "--save", ""]) as process:
        try:
            supervisor.wait_for_redis(url := f"redis://:{PASSWORD}@127.0.0.1:{port}", "the test's Redis")
            yield SimpleNamespace(url=url, port=port, tls_port=tls_port, folder=folder, client=connect(url))
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "form",
    [
        "redis://:{password}@127.0.0.1:{port}/3",
        "redis://default:open%3Bsesame@127.0.0.1:{port}?db=3",
        "redis://127.0.0.1:{port}/3?password={password}&socket_timeout=2.5&protocol=2&health_check_interval=9",
        "unix://:{password}@{folder}/socket?protocol=3&db=3&legacy_responses=no",
        "rediss://:{password}@127.0.0.1:{tls_port}/3?ssl_ca_certs={authority}",
    ],
)
def test_the_broker_takes_every_url_that_the_store_takes(server, certificates, form, monkeypatch):
    for name in ("BROKER_URL", "BROKER_WRITE_URL", "BROKER_READ_URL", "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{name}", "memory://")
    url = form.format(**vars(server), password=PASSWORD, authority=certificates.authority)
    with broker.celery_app(url) as app, connect(url) as client:
        app.send_task(broker.TASK)
        assert broker.TASK in client.lpop(keys.wake_ups(Need()))
    next(changes := (store := JobStore(url, lease_seconds=1)).changes())
    job = store.cancel(store.submit(Order(model=Upload(name="m", sha256="0" * 64)), "/").id)
    assert (next(changes), store.history(1, query="m")) == ({job.id}, [job])


@pytest.mark.parametrize("place", ["127.0.0.1:{port}", "localhost:{port}?ssl_ca_certs={authority}"])
def test_the_broker_refuses_an_unknown_authority_and_another_hosts_certificate(server, certificates, place):
    url = f"rediss://:{PASSWORD}@" + place.format(port=server.tls_port, authority=certificates.authority)
    with broker.celery_app(url) as app, pytest.raises(OperationalError, match="certificate verify failed") as raised:
        app.send_task(broker.TASK)
    assert "sesame" not in str(raised.value)


@pytest.mark.parametrize("ending", ["/0?no_such_option=1", "/0?socket_timeout=soon", "sesame"])
def test_a_url_that_is_wrong_is_refused_without_its_password(server, ending):
    with pytest.raises(InputError, match="no valid URL") as raised:
        supervisor.prepare_redis(server.url + ending)
    assert "sesame" not in str(raised.value)


def test_eviction_is_a_hazard_and_the_services_own_redis_has_none(server, store):
    server.client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "1gb")
    found = list(hazards(server.client))
    server.client.config_set("maxmemory-policy", "noeviction", "maxmemory", "0")
    assert ("evicts keys" in found[-1], list(hazards(store.redis))) == (True, [])


@pytest.fixture(scope="module")
def served(server, certificates):
    options = f"socket_timeout=1&protocol=2&ssl_ca_certs={certificates.authority}"
    settings = {"webhook_secret": SECRET, "outbound_hosts": "127.0.0.1", "job_timeout_seconds": 8}
    with relay(server.tls_port) as network, (server.folder / "log").open("w") as log:
        url = f"rediss://:{PASSWORD}@127.0.0.1:{network.port}/5?{options}"
        with Service(server.folder / "data", log=log, redis_url=url, **settings) as service:
            assert service.submit().json()["verdict"] == "pass"
            yield service, network


def test_the_start_warns_of_a_redis_without_persistence(served, server):
    logged = (server.folder / "log").read_text()
    assert ("Set appendonly yes" in logged, "sesame" in logged, "kombu" in logged) == (True, False, False)


def test_a_full_redis_refuses_new_jobs_and_those_that_it_has_accepted_go_on(served, server, endless, receiver):
    service, _ = served
    overdue = service.start(**endless, webhook_url=receiver.url)
    unwanted, wanted = (service.submit(wait=0).json()["id"] for _ in range(2))
    server.client.config_set("maxmemory", 1)
    try:
        refused = service.submit()
        assert (refused.status_code, service.get("/healthz").status_code) == (503, 503)
        assert "Redis is full" in refused.json()["detail"]
        assert service.request("POST", f"/api/v1/jobs/{unwanted}/cancel").json()["state"] == "cancelled"
        assert service.request("DELETE", f"/api/v1/jobs/{unwanted}").status_code == 204
        assert json.loads(receiver.next()[0])["data"]["error_code"] == "timeout"
        assert service.get(service.job(wanted, wait=PATIENCE_SECONDS)["report_url"]).json()["verdict"] == "pass"
        eventually(lambda: service.job(overdue)["webhook"]["state"] == "delivered")
        with broker.celery_app(server.url) as app:
            app.send_task(broker.TASK)
        assert server.client.llen(keys.wake_ups(Need())) == 1
    finally:
        server.client.config_set("maxmemory", 0)
    assert service.get("/healthz").ok


def test_after_every_connection_was_dropped_requests_are_answered_and_jobs_run(served):
    service, network = served
    network.dropped += network.calls
    statuses = []

    def submitted():
        statuses.append((answer := service.submit(headers={"Idempotency-Key": "dropped"})).status_code)
        return answer.ok and answer.json()

    assert (eventually(submitted)["verdict"], set(statuses)) == ("pass", {503, 200})
