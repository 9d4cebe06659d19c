import pytest

from tests.support.pool import NO_FORKS, RealPool
from tests.support.service import Service


@pytest.fixture(scope="package")
def pool(tmp_path_factory):
    """One pool for each pytest process. It stops when the process goes on to other tests."""
    pool = RealPool(tmp_path_factory.mktemp("pool"), NO_FORKS)
    yield pool
    pool.stop()


@pytest.fixture
def deploy(pool, tmp_path):
    """`deploy(settings, environment=None, worker=True)` gives a Service with its own Redis and a worker."""
    started = []

    def start(settings=None, environment=None, worker=True):
        service = Service(tmp_path / f"service{len(started)}", pool, settings, environment)
        started.append(service)
        if worker:
            service.start_worker()
        return service

    yield start
    for service in started:
        service.stop()
    pool.clear()
