"""`--pool existing`, at the tests' own pool. tests/stock has the whole story."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.pool.test_local_stack import start
from tests.support.campaigns import write_campaign
from tests.support.gate import Gate
from tests.support.pool import ONE, TWO
from tests.support.service import clean_environment, run_cli, write_task
from tests.support.waiting import eventually
from tests.support.webhook import webhook_server
from worker.client.names import request_name
from worker.settings.existing_pool import remember_pool
from worker.stack.claim import Home

OF_THE_PRIVATE_POOL = ("pool", "daemons", "node", "job_view", "slots", "local")
"""Modules of worker.stack."""


def test_a_task_is_followed_at_its_schedd_through_a_kill_of_the_background(pool, tmp_path):
    plain = clean_environment(
        TASKWORKER_HOME=tmp_path,
        TASKWORKER_SCHEDDS__LOOK_INTERVAL_S=1,
        TASKWORKER_TASK_DEFAULTS__SHARED_DISK="false",  # this pool's nodes see none of our files
        CONDOR_CONFIG=pool.client_config,
    )
    home, gate = Home(tmp_path / "existing-pool"), Gate(pool)
    try:
        at_one = plain | {"_condor_SCHEDD_HOST": ONE, "PYTHONPROFILEIMPORTTIME": "1", "TMPDIR": "/tmp"}
        sent = run_cli("submit", write_task(tmp_path / "a", gate.wait), "--pool", "existing", env=at_one)
        first = sent.stdout.strip()
        assert [dag["schedd"] for dag in pool.dags(first)] == [ONE]
        assert "TMPDIR" not in psutil.Process(home.claim().pid).environ()
        for imports in (sent.stderr, home.log.read_text(), (home.path / "worker.log").read_text()):
            assert "worker.settings.loading" in imports
            assert not set(re.findall(r"worker\.stack\.(\w+)", imports)).intersection(OF_THE_PRIVATE_POOL)

        at_two = plain | {"_condor_SCHEDD_HOST": TWO}
        script = tmp_path / "script.py"
        script.write_text("import sys; from worker.api import Client; print(Client().submit(sys.argv[1]))")
        second = run_cli("multicrab", script, write_task(tmp_path / "b"), env=at_two).stdout.strip()
        assert [dag["schedd"] for dag in pool.dags(second)] == [TWO]

        gate.reached()
        eventually(
            lambda: "running" in json.loads(run_cli("status", first, "--json", env=plain).stdout)["counts"]
        )
        assert "Job 1: running" in run_cli("getlog", first, "--jobids", "1", env=plain).stdout
        psutil.Process(home.claim().pid).kill()
        gate.open()
        eventually(lambda: not pool.live(first) and not pool.live(second))
        tasks = json.loads(run_cli("status", first, second, "--json", env=plain).stdout)
        assert [task["status"] for task in tasks] == ["COMPLETED"] * 2
        assert [len(pool.nodes(name)) for name in (first, second)] == [1, 1]
        assert not (tmp_path / "pool").exists()
    finally:
        subprocess.run([sys.executable, "-m", "worker", "down"], env=plain, check=True)
        pool.clear()
    assert home.claim() is None


@pytest.mark.long
def test_a_campaign_is_run_mended_and_announced(pool, tmp_path):
    file = write_campaign(tmp_path / "analysis", {"a": {}, "b": {"JobType": {"scriptArgs": ["3"]}}}, files=1)
    file.with_name("job.sh").write_text('#!/bin/bash\necho first > out.txt; exit "${2:-0}"\n')
    with webhook_server() as server:
        env = clean_environment(
            TASKWORKER_HOME=tmp_path,
            TASKWORKER_SCHEDDS__LOOK_INTERVAL_S=1,
            TASKWORKER_TASK_DEFAULTS__SHARED_DISK="false",
            TASKWORKER_WEBHOOK__URL=server.url,
            CONDOR_CONFIG=pool.client_config,
            _condor_SCHEDD_HOST=ONE,
        )

        def ends():
            events = {event["id"]: event for event in server.events()}.values()
            return [event["status"] for event in events if event["kind"] == "campaign_ended"]

        try:
            first = json.loads(run_cli("submit", file, "--pool", "existing", "--json", env=env).stdout)
            tasks = [sample["task"] for sample in first["samples"].values()]
            assert [len(pool.dags(task)) for task in tasks] == [1, 1]
            assert "exit code 3" in run_cli("status", "skim", "--wait", env=env, check=1).stdout
            file.with_name("job.sh").write_text("#!/bin/bash\necho mended > out.txt\n")
            run_cli("resubmit", "skim", "--send-files", "--wait", env=env)
            assert (
                "a: It was submitted with other script"
                in run_cli("run", file, env=env, cwd=tmp_path, check=2).stderr
            )
            run_cli("run", file, "--again", "a", env=env, cwd=tmp_path)
            assert [path.read_text() for path in tmp_path.glob("results/skim/*/out_1.txt")] == [
                "mended\n"
            ] * 2
            eventually(lambda: ends() == ["FAILED", "COMPLETED", "COMPLETED"], ends)
        finally:
            subprocess.run([sys.executable, "-m", "worker", "down"], env=env, check=True)
            pool.clear()


@pytest.mark.long
def test_the_private_pools_run_outlasts_its_terminal_and_its_task_is_found_beside_the_others(tmp_path):
    home, out = tmp_path / "home", tmp_path / "out"
    task = write_task(tmp_path / "task", "sleep 3; echo 7 >n.txt", JobType={"outputFiles": ["n.txt"]})
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, `run` would rightly ignore it
    run = start("run", task, "--out", out, home=home)
    try:
        name = next(line for line in run.stdout if "Submitted" in line).split()[1]
        next(line for line in run.stdout if "SUBMITTED" in line)
        run.send_signal(signal.SIGHUP)
        assert f"Come back with `taskworker status {name} --wait`" in run.stdout.read()
        assert run.wait(200) == 0 and (out / "n_1.txt").read_text() == "7\n"
    finally:
        run.kill()
    remember_pool(home, "existing")
    plain = clean_environment(TASKWORKER_HOME=home)
    listed = run_cli("list", env=plain)
    assert listed.stdout == "No tasks.\n" and "`taskworker list --pool private`" in listed.stderr
    assert "COMPLETED" in run_cli("status", name, env=plain).stdout
    assert "no task named" in run_cli("--pool", "existing", "status", name, env=plain, check=2).stderr

    remember_pool(home, "private")
    later = f"991231_235959:{name.partition(':')[2]}"
    (home / "existing-pool/artifacts" / later).mkdir(parents=True)
    assert f"{later} on the existing pool" in run_cli("status", request_name(name), env=plain, check=2).stderr
