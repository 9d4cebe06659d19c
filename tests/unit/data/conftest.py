import pytest

from tests.support.datasets import OfflineTask, offline_services


@pytest.fixture
def task(tmp_path):
    """Discovers and splits a task. `settings` are tables of the service's settings."""

    def make(files=None, *, settings=None, **fields):
        return OfflineTask(offline_services(tmp_path, **settings or {}), files, **fields)

    return make
