"""A working day's commands on a real pool, judged by the jobs' own ads."""

import shlex
import subprocess
import sys
from functools import partial
from subprocess import PIPE

import pytest

from tests.support.gate import Gate
from tests.support.pool import ONE
from tests.support.service import clean_environment, run_cli, write_task
from tests.support.waiting import eventually
from worker.api import Client
from worker.model.request import Submitter

SITE = "MachineAttrGLIDEIN_CMSSite0"


def ran(pool, name):
    """Each job's id and round, once for every time that it was put into the queue."""
    return sorted((node["CRAB_Id"], node["CRAB_Attempt"]) for node in pool.nodes(name))


def test_single_jobs_are_killed_wherever_they_stand_and_only_resubmit_starts_them_again(deploy, pool):
    one_by_one = {"_CONDOR_DAGMAN_MAX_SUBMITS_PER_INTERVAL": "1"}
    service = deploy({"jobs": {"max_idle": 1, "retry_delay_s": 3000}, "schedds": {"environment": one_by_one}})
    client = Client(service.settings)
    script = (
        "[ $1 = 1 ] || [ $CRAB_Retry != 0 ] || [ $1 = 7 ] && exit; [ $1 = 2 ] && exit 1; echo é; sleep 600"
    )
    name = service.submit(service.task(script, jobs=7, Site={"whitelist": ["T2_XX_Small"]}))
    states = {"1": "finished", "2": "cooloff", "3": "running", "4": "idle", "7": "unsubmitted"}
    eventually(lambda: service.job_states(name).items() >= states.items(), lambda: service.job_states(name))

    getlog = partial(service.cli, "getlog", name, "--jobids", 3, check=None)
    eventually(lambda: "\né\n" in getlog().stdout, getlog)
    service.cli("kill", name, "--jobids", "1-2,7", "--wait")
    assert service.job_states(name).items() >= (states | {"2": "killed", "7": "killed"}).items()
    [running] = [node for node in pool.nodes(name) if node["CRAB_Id"] == "3"]
    assert (running["JobStatus"], running["NumJobStarts"]) == (2, 1)

    pieces = client.follow_log(name, 3)
    followed = next(pieces)
    assert followed.endswith("\né\n")
    client.kill(name, [3])
    followed += "".join(pieces)
    assert followed == client.log(name, 3) and "stopped from outside" in followed
    killed = client.status(name).jobs["3"]
    assert (killed.state, killed.last_attempt.site) == ("killed", "T2_XX_Small")
    assert service.cli("status", name, "--jobids", 3).stdout.count("T2_XX_Small") == 1

    assert "KILLED" in service.cli("kill", name, "--wait").stdout
    service.cli("resubmit", name, "--jobids", "2,7", "--wait", check=1)
    done = dict.fromkeys("127", "finished")
    assert service.job_states(name) == done | dict.fromkeys("3456", "killed")
    assert client.status(name).record.failure.startswith("4 of 7 job(s) failed, 4 of them by being killed; ")
    # DAGMan takes its limit of idle jobs loosely, so 5 and 6 may have been queued.
    expected = [("1", 0), ("2", 0), ("2", 1), ("3", 0), ("4", 0), ("7", 1)]
    assert [run for run in ran(pool, name) if run not in (("5", 0), ("6", 0))] == expected
    assert client.resubmit(name, "3") == ("3",) and client.wait(name, 150).jobs["3"].state == "finished"
    client.services.condor.close()


def test_a_log_can_be_followed_before_its_task_is_split(deploy):
    service = deploy(worker=False)
    name = service.submit(service.task("echo from the job"))
    command = [sys.executable, "-m", "worker", "getlog", name, "--follow"]
    with subprocess.Popen(command, env=service.env, stdout=PIPE, stderr=PIPE, text=True) as following:
        assert "No worker" in following.stderr.readline()
        service.start_worker()
        printed, said = following.communicate(timeout=200)
    assert following.returncode == 0 and "\nfrom the job\n" in printed and "--- Job 1: finished" in said


def test_a_job_that_is_killed_before_its_round_is_sent_never_reaches_the_queue(deploy, pool):
    service = deploy()
    client = Client(service.settings)
    for schedd in service.services.directory.schedds():
        service.services.stats.set_drained(schedd, True)
    late = {"extraJDL": ["+CRAB_JobReleaseTimeout = 1"]}
    name, early = (service.submit(service.task(jobs=jobs, Debug=late)) for jobs in (2, 1))
    for task in (name, early):
        service.until(task, lambda record: record.waiting_for)
    client.kill(name, "2")
    shown = service.cli("status", name).stdout
    assert "Waiting:  The kill of job(s) 2 is pending." in shown
    assert f"Waiting:  {service.store.get(name).note}" in shown
    client.kill(early)
    assert client.wait(early, 150).status == "KILLED" and client.resubmit(early) == ("1",)
    for schedd in service.services.directory.schedds():
        service.services.stats.set_drained(schedd, False)

    assert client.wait(name, 150).counts == {"finished": 1, "killed": 1} and ran(pool, name) == [("1", 0)]
    again = client.recover(name)
    assert [client.wait(task, 150).status for task in (early, again)] == ["COMPLETED"] * 2
    assert (ran(pool, early), ran(pool, again)) == ([("1", 1)], [("2", 0)])
    service.services.condor.close()


@pytest.mark.long
def test_later_attempts_avoid_a_site_that_fails_jobs_which_succeed_elsewhere(deploy, pool):
    service, gate = deploy({"jobs": {"retry_delay_s": 6}}), Gate(pool)
    at_the_bad_site = 'grep -q "^GLIDEIN_CMSSite = .T3_XX_Local" "$_CONDOR_MACHINE_AD"'
    # In the first round, the first four jobs go to that site and the others do not.
    wish = 'CRAB_Retry > 0 || (int(CRAB_Id) <= 4) == (TARGET.GLIDEIN_CMSSite == "T3_XX_Local")'
    script = f"{at_the_bad_site} || exit 0; [ $1.$CRAB_Retry = 4.0 ] || exit 7; {gate.wait}exit 1"
    name = service.submit(service.task(script, jobs=6, Debug={"extraJDL": [f"requirements = {wish}"]}))
    # Job 4 fails last, so that its retry can learn from all the others.
    service.until(name, lambda record: record.counts == {"failed": 3, "finished": 2, "running": 1})
    gate.open()
    [warning] = service.wait(name)["warnings"]
    assert warning.startswith("T3_XX_Local has failed most of this task's jobs")
    [retry] = [node for node in pool.nodes(name) if node["CRAB_Retry"]]
    assert retry["CRAB_FailedSites"] == "T3_XX_Local"
    assert retry[SITE] != "T3_XX_Local" or retry["JobStartDate"] - retry["QDate"] >= 3

    service.cli("resubmit", name, "--wait")
    reruns = [node for node in pool.nodes(name) if node["CRAB_Attempt"]]
    assert len(reruns) >= 3 and not any("T3_XX_Local" in node["DESIRED_SITES"] for node in reruns)


def test_what_a_failed_run_suggests_works_when_it_is_typed(tmp_path):
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home")
    data, shown = tmp_path / "data", tmp_path / "shown here"
    for folder in (data, shown):
        folder.mkdir()
        (folder / "part").write_text(folder.name)
    script = f'[ $CRAB_Retry = 0 ] && exit 3; cat "$2" "{shown}/part" >out.txt'
    task = write_task(
        tmp_path / "task", script, JobType={"outputFiles": ["out.txt"], "scriptArgs": [str(data / "part")]}
    )

    def advice(result):
        return [shlex.split(line)[1:] for line in result.stdout.partition("Next:\n")[2].splitlines()]

    getlog, resubmit = advice(run_cli("run", task, "--show", shown, env=env, cwd=tmp_path, check=1))
    assert "exit code 3" in run_cli(*getlog, env=env).stdout
    [getoutput] = advice(run_cli(*resubmit, env=env))
    run_cli(*getoutput, env=env, cwd=tmp_path)
    assert [file.read_text() for file in tmp_path.glob("results/*/out_1.txt")] == ["datashown here"]


@pytest.mark.long
def test_another_users_small_task_does_not_wait_for_all_the_jobs_of_a_large_one(deploy, pool):
    service = deploy({"schedds": {"weights": {ONE: 1}}})
    one_core = {"whitelist": ["T2_XX_Small"]}
    large = service.submit(service.task("sleep 3", jobs=100, Site=one_core))
    service.until(large, lambda record: "finished" in record.counts)
    small = service.submit(service.task(Site=one_core), user=Submitter(name="latecomer"))
    assert service.wait(small)["status"] == "COMPLETED"
    assert sum(node["JobStatus"] == 1 for node in pool.nodes(large)) > 20
