"""Each file of stories has a new pool, and so may restart or reconfigure it."""

import os
import shutil

import pytest

from tests.stock.pool import SETTINGS, StockPool
from tests.stock.user import User
from tests.support.service import Service
from worker.settings.loading import merge


@pytest.fixture(scope="module")
def pool_config():
    """A file overrides this to give its pool more configuration from the start."""
    return ""


@pytest.fixture(scope="module")
def pool(tmp_path_factory, pool_config):
    if os.geteuid():
        pytest.fail("These tests need root: the pool's daemons and users have separate accounts.", False)
    pool = StockPool(tmp_path_factory.mktemp("pool"), pool_config)
    yield pool
    pool.stop()


@pytest.fixture
def deploy(pool, tmp_path):
    """`deploy(settings, environment=None, worker=True)` gives a Service with a token for the user crab."""
    started = []

    def start(settings=None, environment=None, worker=True):
        service = Service(
            tmp_path / f"service{len(started)}", pool, merge(SETTINGS, settings or {}), environment
        )
        started.append(service)
        if worker:
            service.start_worker()
        return service

    yield start
    for service in started:
        service.stop()


@pytest.fixture(scope="module")
def alice(pool):
    user = User(pool, "alice")
    yield user
    shutil.rmtree(user.home / "venv", ignore_errors=True)  # pytest keeps the folders of its last runs
