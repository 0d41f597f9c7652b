import subprocess

import pytest

from nodewise.service.redis_server import own_redis
from nodewise.service.supervisor import wait_for_redis
from nodewise.workers.store import JobStore
from tests.support.network import certificates  # noqa: F401
from tests.support.service import compiled, endless, receiver, service  # noqa: F401


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with own_redis(tmp_path_factory.mktemp("store")) as own, subprocess.Popen(own.command) as server:
        wait_for_redis(own.url, "the test's Redis")
        yield own.url
        server.terminate()


@pytest.fixture
def store(url):
    store = JobStore(url, lease_seconds=60)
    store.redis.flushall()
    return store
