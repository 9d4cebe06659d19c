import pytest

from tests.support.desk import Desk


@pytest.fixture
def desk(tmp_path, redis_url, monkeypatch):
    return Desk(tmp_path, redis_url, monkeypatch)
