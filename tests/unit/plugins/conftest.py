import pytest

from tests.support.cms_services import cms_services
from tests.support.datasets import OfflineTask, offline_services
from tests.support.rucio.desk import Desk
from worker.settings.loading import merge


@pytest.fixture
def task(tmp_path):
    """Discovers and splits a task. `settings` are tables of the service's settings."""

    def make(files=None, *, settings=None, **fields):
        return OfflineTask(offline_services(tmp_path, **settings or {}), files, **fields)

    return make


@pytest.fixture(scope="session")
def cms_certificates(rucio_root):
    """The stand-ins' SSL context, and the [tls] settings of a client that they and Rucio accept."""
    authority = rucio_root.server.authority
    return authority.server_context(authority.server()), rucio_root.tls


@pytest.fixture
def cms(cms_certificates):
    with cms_services(cms_certificates[0]) as server:
        yield server


@pytest.fixture
def cms_settings(cms, cms_certificates):
    """Returns the settings for the stand-ins, with any changes."""
    return lambda **changes: merge({**cms.settings(), "tls": cms_certificates[1]}, changes)


@pytest.fixture
def desk(cms, rucio, redis_url, tmp_path):
    return Desk(cms, rucio, redis_url, tmp_path)
