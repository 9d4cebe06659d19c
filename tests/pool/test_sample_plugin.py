"""A third-party package adds its plugins through entry points and settings alone."""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.support.plugins import install
from tests.support.pool import ONE, TWO
from tests.support.service import ROOT, clean_environment, run_cli, write_task
from tests.support.waiting import eventually
from worker.model.request import Submitter

SAMPLE = ROOT / "tests/sample_plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(SAMPLE, tmp_path_factory.mktemp("sample"))


def test_its_action_and_its_picker_decide_on_a_real_pool(installed, deploy, pool):
    service = deploy(tomllib.loads((SAMPLE / "settings.toml").read_text()), installed)
    listed = json.loads(service.cli("plugins", "--json").stdout)
    assert {plugin["name"] for plugin in listed if plugin["package"] == "campus-rules"} >= {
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


@pytest.mark.long
def test_its_front_end_its_shaper_and_its_listener_serve_a_task(installed, deploy, pool, tmp_path):
    (tmp_path / "ledger").mkdir()
    variables = {"TASKWORKER_PLUGINS__CAMPUS__LEDGER": tmp_path / "ledger"}
    variables["TASKWORKER_PLUGINS__CAMPUS__MAX_CORE_HOURS"] = 77
    service = deploy({"chains": {"after": {"Splitter": ["BudgetCheck"]}}}, installed | variables)
    ticket = {"number": 17, "opened": 1_800_000_000, "user": "alice", "command": "echo from a ticket"}
    for record in (ticket, ticket, {"number": "x"}):
        service.services.dispatcher.app.send_task("taskworker.enqueue", [record], {"front_end": "tickets"})

    name = "270115_080000:alice_crab_ticket17"
    assert service.wait(name)["status"] == "COMPLETED"
    assert service.store.names() == [name] and "of 77 core hours" in service.store.log(name)
    [job] = pool.nodes(name)
    assert (job["CostCentre"], job["ExitCode"]) == ("physics/alice", 0)
    assert "T3_XX_Local" in job["DESIRED_SITES"] and "T2_XX_Gpu" not in job["DESIRED_SITES"]
    entry = tmp_path / "ledger" / name
    eventually(lambda: entry.exists() and entry.read_text() == "alice COMPLETED\n", "the ledger")
    assert "| `max_core_hours` | integer > 0 | `1000` |" in service.cli("settings").stdout
    checks = {
        finding["check"]
        for finding in json.loads(service.cli("doctor", "--json", check=None).stdout)["checks"]
    }
    assert {"tickets", "crabserver"} <= checks
