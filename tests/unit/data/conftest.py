import pytest

from tests.support.certificates import Authority
from tests.support.cms_services import cms_services
from tests.support.datasets import OfflineTask, offline_services
from worker.settings.loading import merge


@pytest.fixture
def task(tmp_path):
    """Discovers and splits a task. `settings` are tables of the service's settings."""

    def make(files=None, *, settings=None, **fields):
        return OfflineTask(offline_services(tmp_path, **settings or {}), files, **fields)

    return make


@pytest.fixture(scope="session")
def cms_certificates(tmp_path_factory):
    """The stand-ins' SSL context, and the [tls] settings of a client that they accept."""
    authority = Authority(tmp_path_factory.mktemp("authority"))
    return authority.server_context(authority.server()), authority.tls_settings(authority.client("worker"))


@pytest.fixture
def cms(cms_certificates):
    with cms_services(cms_certificates[0]) as server:
        yield server


@pytest.fixture
def cms_settings(cms, cms_certificates):
    """Returns the settings for the stand-ins, with any changes."""
    return lambda **changes: merge({**cms.settings(), "tls": cms_certificates[1]}, changes)
