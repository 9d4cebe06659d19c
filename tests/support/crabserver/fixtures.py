"""Fixtures for tests that stand behind crabserver. A test module names this one in `pytest_plugins`."""

from functools import cache

import pytest

from tests.support.certificates import Authority
from tests.support.crabserver.server import StandIn


@cache
def _identities(folder):
    """Once per process, since keys are slow to make."""
    authority = Authority(folder)
    return authority, authority.server(), authority.client("service")


@pytest.fixture
def crabserver(tmp_path_factory):
    """Fails the test if anything broke one of the server's rules."""
    stand_in = StandIn(*_identities(tmp_path_factory.getbasetemp() / "crabserver-authority"))
    stand_in.start()
    yield stand_in
    stand_in.kill()
    assert stand_in.broken_rules == []
