"""Reading the settings, and checking the plugins that they name."""

import subprocess
import sys

import pytest

from tests.support.service import clean_environment
from worker.engine.admission import check_access
from worker.engine.startup import check_plugins
from worker.errors import Refuse, SettingsError
from worker.model.states import Command
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.settings.loading import load_settings


def loaded(tmp_path, text="", **variables):
    (tmp_path / "site.toml").write_bytes(text.encode())
    return load_settings(
        {"TASKWORKER_HOME": str(tmp_path), "TASKWORKER_CONFIG": str(tmp_path / "site.toml"), **variables}
    )


def test_variables_win_over_the_file_key_by_key(tmp_path):
    text = '\ufeffcontact = "a"\r\n[Limits]\r\nmax_jobs = 5\r\nMAX_CORES = 4\r\n'
    settings = loaded(tmp_path, text, TASKWORKER_LIMITS__MAX_JOBS="7", TASKWORKER_NAME="123")
    assert (settings.limits.max_jobs, settings.limits.max_cores, settings.contact, settings.name) == (
        7,
        4,
        "a",
        "123",
    )
    assert settings.retry_policy("Splitter").retry_interval == (30, 60, 120, 0)


@pytest.mark.parametrize(
    ("text", "variables", "message"),
    [
        ("max_retry = 2", {}, "max_retry is 2, but retry_interval has 4"),
        ("[retries.Splitter]\nretry_interval = [1]", {}, "retry_interval has 1"),
        ("max_retries = 2", {}, "Did you mean max_retry"),
        ("[limits]\nmax_jobs = 0", {}, "limits.max_jobs"),
        ("= 1", {}, "not valid TOML"),
        ("", {"TASKWORKER_COLECTOR": "x"}, "Did you mean collector"),
        ("", {"TASKWORKER_MAX_RETRY": "many"}, "TASKWORKER_MAX_RETRY must be JSON"),
    ],
)
def test_bad_settings_are_named(tmp_path, text, variables, message):
    with pytest.raises(SettingsError, match=message):
        loaded(tmp_path, text, **variables)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chains": {"kill": ["DagmanKiler"]}}, "Did you mean 'DagmanKiller'"),
        ({"schedds": {"picker": "dice"}}, "Installed: capacity, memory"),
        ({"chains": {"submit": ["Splitter"]}}, "must end in the same action"),
    ],
)
def test_plugins_are_checked(settings, message):
    with pytest.raises(SettingsError, match=message):
        check_plugins(Services(convert(settings, Settings), offline=True))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("DagmanKiller = other:Killer", "Two packages provide 'DagmanKiller'"),
        ("Mine = nowhere:Mine", "cannot be imported"),
        ("Mine = json:JSONDecoder", "not a complete Action"),
    ],
)
@pytest.mark.slow
def test_a_worker_does_not_start_with_a_broken_plugin(tmp_path, entry, message):
    info = tmp_path / "other-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[taskworker.actions]\n{entry}\n")
    env = clean_environment(TASKWORKER_HOME=tmp_path, TASKWORKER_CHAINS__KILL='["Mine", "DagmanKiller"]')
    command = [sys.executable, "-m", "celery", "-A", "worker", "worker"]
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_access_rules():
    access = {"users": ["test*"], "banned_users": ["testbad"], "disabled_commands": ["RESUBMIT"]}
    settings = convert({"access": access}, Settings)
    check_access("testuser", Command.SUBMIT, settings)
    check_access("testbad", Command.KILL, settings)
    for user, command, message in (
        ("other", Command.SUBMIT, "not among those who may"),
        ("testbad", Command.SUBMIT, "banned"),
        ("testuser", Command.RESUBMIT, "switched off"),
    ):
        with pytest.raises(Refuse, match=message):
            check_access(user, command, settings)
