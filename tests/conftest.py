"""Real servers for the tests. If one cannot be started, the tests that need it fail."""

import gc
import os

import pytest
from hypothesis import settings as hypothesis_settings

from tests.support import forks
from tests.support.rucio.running import RucioServer
from tests.support.rucio.tenant import Root, Tenant
from tests.support.service import clean_environment
from worker import clock
from worker.stack.redis_server import RedisServer

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


# By default Python spends a third of the collection's time searching the modules for cycles.
gc.set_threshold(5000, 20, 100)


def pytest_collection_modifyitems(config, items):
    """xdist gives each process a stretch of the list. Each starts with its share of the long pool tests."""
    count = getattr(config, "workerinput", {}).get("workercount", 1)
    ordered = sorted(items, key=lambda item: item.path.parent.name != "pool")
    on_a_pool = sum(item.path.parent.name == "pool" for item in items)
    long, short = ordered[:on_a_pool], ordered[on_a_pool:]
    ends = [len(short) * n // count for n in range(count + 1)]
    items[:] = [item for n in range(count) for item in (*long[n::count], *short[ends[n] : ends[n + 1]])]


@pytest.fixture(scope="session", autouse=True)
def _forks():
    with forks.allowed(clean_environment()):
        yield


@pytest.fixture(autouse=True)
def _own_clock():
    """Not that of an earlier test's Redis."""
    clock.follow(None)


@pytest.fixture
def redis_url(tmp_path):
    """A real Redis, for tests that need no pool."""
    server = RedisServer(tmp_path / "redis")
    server.wait_until(server.answers)
    yield server.url
    server.process.kill()
    server.stop()


@pytest.fixture(scope="session")
def rucio_root(tmp_path_factory, request):
    """One Rucio for all the pytest processes."""
    folder, owner = tmp_path_factory.getbasetemp(), os.getpid()
    if hasattr(request.config, "workerinput"):
        folder, owner = folder.parent, os.getppid()
    return Root(RucioServer(folder / "rucio", owner))


@pytest.fixture
def rucio(rucio_root):
    return Tenant(rucio_root)
