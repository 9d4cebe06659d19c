"""Celery's own variables, which a shell may have from another program, lead no message astray."""

import os
import subprocess
import sys

import pytest

from tests.support.desk import Desk
from tests.support.service import clean_environment, write_task

pytestmark = pytest.mark.slow

VARIABLES = [
    f"{prefix}{name}"
    for prefix in ("", "CELERY_")
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
]


@pytest.fixture
def elsewhere(tmp_path):
    (tmp_path / "their_config.py").write_text("task_default_queue = 'theirs'\n")
    return dict.fromkeys(VARIABLES, f"redis+socket://{tmp_path}/gone") | {
        "CELERY_CONFIG_MODULE": "their_config"
    }


def test_a_client_sends_to_redis_url_and_leaves_its_programs_variables_alone(
    tmp_path, redis_url, monkeypatch, elsewhere
):
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in elsewhere.items():
        monkeypatch.setenv(name, value)
    desk = Desk(tmp_path, redis_url, monkeypatch)
    desk.client.submit(write_task(tmp_path / "task"))
    assert desk.services.dispatcher.backlog() == 1
    assert elsewhere.items() <= os.environ.items()


def test_the_celery_command_uses_redis_url(tmp_path, redis_url, monkeypatch, elsewhere):
    Desk(tmp_path, redis_url, monkeypatch).client.submit(write_task(tmp_path / "task"))
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", TASKWORKER_REDIS_URL=redis_url, **elsewhere)
    command = [sys.executable, "-m", "celery", "-A", "worker", "purge", "--force"]
    purged = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert "Purged 1 message" in purged.stdout, purged.stderr
