import pytest

from nodewise.workers.store import JobStore
from tests.support.network import certificates  # noqa: F401
from tests.support.service import compiled, endless, receiver, redis_of  # noqa: F401


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with redis_of(tmp_path_factory.mktemp("store")) as started:
        yield started


@pytest.fixture
def store(url):
    store = JobStore(url, lease_seconds=60)
    store.redis.flushall()
    return store
