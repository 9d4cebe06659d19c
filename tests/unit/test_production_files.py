"""The shipped settings and systemd units."""

import shlex
import subprocess

from tests.support.certificates import Authority
from tests.support.production import CONFIG, localised
from tests.support.service import as_variables
from worker.engine.startup import check_plugins
from worker.services import Services
from worker.settings.loading import load_settings


def test_a_worker_would_start_with_the_production_settings(tmp_path):
    secrets = shlex.split((CONFIG / "production/secrets.env").read_text(), comments=True)
    variables = dict(line.split("=", 1) for line in secrets)
    variables["TASKWORKER_CONFIG"] = str(CONFIG / "production/taskworker.toml")
    authority = Authority(tmp_path)
    variables |= as_variables(
        {"home": str(tmp_path), "tls": authority.tls_settings(authority.client("service"))}
    )
    settings = load_settings(variables, with_stack=False)
    check_plugins(Services(settings, offline=True))
    assert settings.redis_url.startswith("rediss://:")
    assert settings.retry_policy("DataDiscovery").max_retry == 5
    assert settings.engine.keep_days > settings.limits.lifetime_days


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    units = sorted((CONFIG / "systemd").iterdir())
    assert units
    for unit in units:
        (tmp_path / unit.name).write_text(localised(unit.read_text()))
    command = ["systemd-analyze", "verify", "--man=no", *(tmp_path / unit.name for unit in units)]
    result = subprocess.run(command, capture_output=True, text=True)
    # An unknown key draws only a warning, which names the unit.
    assert result.returncode == 0 and "taskworker" not in result.stdout + result.stderr, result.stderr
