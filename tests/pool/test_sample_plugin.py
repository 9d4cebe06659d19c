"""A third-party package adds an action and a picker, through entry points and settings alone."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.pool import ONE, TWO
from tests.support.service import ROOT, clean_environment, run_cli, write_task
from worker.model.request import Submitter

SAMPLE = ROOT / "tests/sample_plugin"
SETTINGS = tomllib.loads((SAMPLE / "settings.toml").read_text())


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variable with which a process finds the package."""
    folder = tmp_path_factory.mktemp("sample")
    source = shutil.copytree(SAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder / 'site'}"}


def test_its_action_and_its_picker_decide_on_a_real_pool(installed, deploy, pool):
    service = deploy(SETTINGS, installed)
    listed = json.loads(service.cli("plugins", "--json").stdout)
    assert {plugin["name"] for plugin in listed if plugin["package"] == "campus-rules"} == {
        "BudgetCheck",
        "home",
    }

    # This process does not have the package: the worker's settings decide on the chain.
    def submit(user, jobs):
        return service.submit(service.task(jobs=jobs), user=Submitter(name=user))

    homes = {submit("alice", 1): TWO, submit("bob", 1): ONE}
    greedy = submit("alice", 3)
    refusal = service.wait(greedy)
    assert refusal["status"] == "SUBMITREFUSED" and "62 core hours; the limit is 50" in refusal["failure"]
    assert pool.dags(greedy) == []
    for name, home in homes.items():
        assert service.wait(name)["status"] == "COMPLETED"
        assert [dag["schedd"] for dag in pool.dags(name)] == [home]
        log = service.store.log(name)
        assert "21 of 50 core hours" in log and f"Chose {home}: the home of" in log


def test_plan_runs_its_action_and_a_mistake_in_its_settings_stops_the_worker(installed, tmp_path):
    env = clean_environment(TASKWORKER_HOME=tmp_path, TASKWORKER_CONFIG=SAMPLE / "settings.toml", **installed)
    assert "the limit is 50" in run_cli("plan", write_task(tmp_path, jobs=3), env=env, check=2).stderr

    env["TASKWORKER_PLUGINS"] = '{"campus": {"max_core_hour": 5}}'
    command = [sys.executable, "-m", "celery", "-A", "worker", "worker"]
    worker = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert worker.returncode == 1
    assert "plugins.campus: Unknown key max_core_hour. Did you mean max_core_hours?" in worker.stderr
