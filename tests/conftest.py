"""Real servers for the tests. If one cannot be started, the tests that need it fail."""

import gc
import os
from itertools import cycle, groupby, islice

import pytest
from hypothesis import settings as hypothesis_settings

from tests.support import forks
from tests.support.rucio.running import RucioServer
from tests.support.rucio.tenant import Root, Tenant
from tests.support.service import clean_environment
from worker import clock
from worker.stack.children import RedisServer

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

# They need root, so they run only when they are named, as by `make stock`.
collect_ignore = ["stock"]

# By default Python spends a third of the collection's time searching the modules for cycles.
gc.set_threshold(5000, 20, 100)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make quick`")
    config.addinivalue_line("markers", "long: run by `make test-long`, and not by `make test`")


def pytest_itemcollected(item):
    if "rucio_root" in item.fixturenames:
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist gives each process an equal stretch of the list. Each starts with its share of the pool tests."""
    shares = [[] for _ in range(getattr(config, "workerinput", {}).get("workercount", 1))]
    long = [item for item in items if item.path.parent.name == "pool"]
    short = (item for item in items if item.path.parent.name != "pool")
    for share, (_, together) in zip(cycle(shares), groupby(long, _sharing_servers)):
        share.extend(together)
    dealt = []
    for number, share in enumerate(shares):
        length = (len(items) - len(dealt)) // (len(shares) - number)
        dealt += [*share, *islice(short, max(0, length - len(share)))]
    items[:] = dealt


def _sharing_servers(item):
    """Tests that share a browser, say, go to one process, or each process would start its own."""
    scopes = {fixtures[-1].scope for fixtures in item._fixtureinfo.name2fixturedefs.values()}
    return item.path if scopes & {"module", "class"} else item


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
