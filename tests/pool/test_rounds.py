"""Retries, resubmission and kills, judged by the jobs' own ads."""

import json

import pytest

from tests.support.gate import Gate
from tests.support.service import EXAMPLES
from tests.support.waiting import eventually
from worker.condor.writer import Expr
from worker.model.record import RoundState

MY_AD = 'ad() { sed -n "s/^$1 = //p" "$_CONDOR_JOB_AD"; }\n'


def runs(pool, name, *attributes):
    return sorted(tuple(node.get(key) for key in ("CRAB_Id", *attributes)) for node in pool.nodes(name))


def test_a_job_that_outgrows_its_memory_completes_in_a_later_round(deploy, pool, tmp_path):
    service = deploy()
    name = service.cli("submit", EXAMPLES / "outgrow/task.toml", "--wait").stdout.strip()

    first, second = [node for node in pool.nodes(name) if node["CRAB_Id"] == "2"]
    assert (first["RequestMemory"], first["CRAB_Attempt"], first["JobStatus"]) == (100, 0, 3)
    assert "Removed for memory" in first["RemoveReason"]
    assert (first["JobExitCode"], first["Chirp_CRAB3_Job_ExitCode"], second["CRAB_Retry"]) == (
        50660,
        50660,
        1,
    )
    service.cli("getlog", name, "--out", tmp_path)
    assert "stopped from outside" in (tmp_path / "job_out.2.0.txt").read_text()
    assert second["RequestMemory"] >= 300
    assert (second["CRAB_Attempt"], second["ExitCode"]) == (1, 0)
    assert [job_id for (job_id,) in runs(pool, name)] == ["1", "2", "2", "3"]
    service.cli("getoutput", name, "--out", tmp_path)
    assert json.loads((tmp_path / "table_2.json").read_text())["RequestMemory"] == second["RequestMemory"]
    shown = service.cli("status", name).stdout
    assert "100 MB" in shown and f"{second['RequestMemory']} MB" in shown and "Removed for memory" in shown
    assert "nothing to resubmit" in service.cli("resubmit", name, check=2).stderr
    log = service.cli("getlog", name).stdout
    assert "DAGJob.jdl" in log and "universe = scheduler" in log and "ScheddStats" in log
    lines = [json.loads(line) for line in service.worker_log().splitlines() if line.startswith("{")]
    assert all({"task", "action", "attempt"} <= line.keys() for line in lines)
    assert (name, "DagmanCreator", 1) in {(line["task"], line["action"], line["attempt"]) for line in lines}


@pytest.mark.long
def test_wall_time_is_raised_in_one_round_up_to_the_limit_unless_a_job_hangs(deploy, pool):
    service = deploy({"jobs": {"seconds_per_minute": 1, "gather_s": 100}, "limits": {"max_runtime_min": 21}})
    # The busy process is killed before it ends, so that only HTCondor has counted its time: in whole seconds.
    work = "import time\nwhile time.process_time() < 1.3: sum(range(10**5))\ntime.sleep(600)"
    busy = f"echo begun; [ $1 = 3 ] || python3 -c '{work}' & sleep 600"
    name = service.submit(service.task(busy, jobs=3, JobType={"maxJobRuntimeMin": 20}))
    status = service.wait(name)

    assert status["status"] == "FAILED" and "50664" in status["failure"]
    assert service.cli("getlog", name, "--jobids", "1,2").stdout.count("\nbegun\n") == 2
    expected = [("1", 0, 20), ("1", 1, 21), ("2", 0, 20), ("2", 1, 21), ("3", 0, 20)]
    assert runs(pool, name, "CRAB_Attempt", "MaxWallTimeMinsRun") == expected
    assert "almost no CPU" in service.cli("status", name).stdout


def test_resubmit_reruns_only_failed_jobs_with_their_new_resources(deploy, pool, tmp_path):
    service = deploy()
    script = (
        "[ $1 = 3 ] && echo begun && sleep 600\n"
        "[ $1 = 2 ] && [ $CRAB_Retry -lt 2 ] && exit 7\necho $1 >out.txt"
    )
    name = service.submit(
        service.task(script, jobs=3, JobType={"outputFiles": ["out.txt"], "maxMemoryMB": 2000})
    )
    eventually(lambda: service.job_states(name) == {"1": "finished", "2": "failed", "3": "running"})

    assert "job 1 is finished" in service.cli("resubmit", name, "--jobids", "1,2", check=2).stderr
    assert "limit of 5000 MB" in service.cli("resubmit", name, "--maxmemory", 5001, check=2).stderr
    assert "T2_ZZ_None" in service.cli("resubmit", name, "--sitewhitelist", "T2_ZZ_None", check=2).stderr
    options = ("--maxmemory", 4500, "--maxjobruntime", 9999, "--priority", 77, "--sitewhitelist", "T2_XX_Gpu")
    assert "lowered from 9999" in service.cli("resubmit", name, *options).stderr
    service.until(name, lambda record: record.rounds[-1].state is RoundState.ENDED)
    service.cli("resubmit", name, "--jobids", "2")
    eventually(lambda: service.job_states(name)["2"] == "finished")

    asked = ("CRAB_Attempt", "RequestMemory", "MaxWallTimeMinsRun", "JobPrio")
    assert runs(pool, name, *asked) == [
        ("1", 0, 2000, 1250, 10),
        ("2", 0, 2000, 1250, 10),
        ("2", 1, 4500, 2750, 77),
        ("2", 2, 4500, 2750, 77),
        ("3", 0, 2000, 1250, 10),
    ]
    reruns = [node for node in pool.nodes(name) if node["CRAB_Attempt"]]
    assert {(node["DESIRED_SITES"], node["MachineAttrGLIDEIN_CMSSite0"]) for node in reruns} == {
        ("T2_XX_Gpu",) * 2
    }
    assert [(n["JobStatus"], n["NumJobStarts"]) for n in pool.nodes(name) if n["CRAB_Id"] == "3"] == [(2, 1)]
    service.cli("getoutput", name, "--out", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["out_1.txt", "out_2.txt"]

    assert "KILLED" in service.cli("kill", name, "--wait").stdout
    assert pool.live(name) == []
    assert service.job_states(name) == {"1": "finished", "2": "finished", "3": "killed"}
    assert "\nbegun\n" in service.cli("getlog", name, "--jobids", "3").stdout
    assert "job 1 is finished" in service.cli("resubmit", name, "--jobids", "1", check=2).stderr
    service.cli("kill", name)


def test_exit_codes_decide_on_retries_and_an_ended_round_never_runs_again(deploy, pool):
    service = deploy()
    script = MY_AD + (
        "case $1 in 1) [ $(ad CRAB_Retry) = 1 ] || exit 1;; 2) exit 1;; 3) exit 7;; 4) exit 0;;\n"
        "5) [ $(ad CRAB_Attempt) = 1 ] || exit 84;; esac; touch out.txt"
    )
    name = service.submit(service.task(script, jobs=5, JobType={"outputFiles": ["out.txt"]}))
    status = service.wait(name)

    codes = {job["id"]: [attempt["exit_code"] for attempt in job["attempts"]] for job in status["jobs"]}
    assert codes == {"1": [1, 0], "2": [1, 1, 1], "3": [7], "4": [60302], "5": [84, 0]}
    assert status["status"] == "FAILED"
    before = pool.nodes(name)
    assert len(before) == 9
    failed_at, rerun = (node for node in before if node["CRAB_Id"] == "5")
    assert failed_at["MachineAttrGLIDEIN_CMSSite0"] not in rerun["DESIRED_SITES"]
    shown = service.cli("status", name, "--long").stdout
    assert "1 job(s) (4), exit code 60302" in shown and "Timeline" in shown and f"resubmit {name}" in shown

    dag = pool.dags(name)[0]
    assert dag["JobStatus"] == 5
    assert pool.act(dag["schedd"], "Release", f"ClusterId == {dag['ClusterId']}") == 1
    eventually(lambda: (pool.dags(name)[0]["NumJobStarts"], pool.dags(name)[0]["JobStatus"]) == (2, 5))
    assert len(pool.nodes(name)) == 9


def test_a_dag_that_is_held_before_it_starts_waits_for_its_release(deploy, pool):
    service = deploy()
    name = service.submit(service.task(Ads={"TestStayIdle": True}))
    dag = eventually(lambda: [dag for dag in pool.dags(name) if dag["JobStatus"] == 1])[0]
    this = f"ClusterId == {dag['ClusterId']}"
    pool.act(dag["schedd"], "Hold", this)
    service.until(name, lambda record: record.rounds[0].paused)

    service.services.condor.edit(dag["schedd"], Expr(this), "TestStayIdle", False)
    pool.act(dag["schedd"], "Release", this)
    assert service.wait(name)["status"] == "COMPLETED"
    assert len(pool.dags(name)) == len(pool.nodes(name)) == 1


def test_a_round_stops_when_most_jobs_fail_and_submits_only_a_few_at_a_time(deploy, pool):
    few_a_second = {"_CONDOR_DAGMAN_MAX_SUBMITS_PER_INTERVAL": "5"}
    service = deploy({"jobs": {"max_idle": 1}, "schedds": {"environment": few_a_second}})
    name = service.submit(service.task("exit 7", jobs=200, General={"failureLimit": 2}))
    status = service.wait(name)

    assert status["counts"] == {"failed": 200}
    assert "most of its jobs so far had failed" in status["jobs"][-1]["note"]
    assert 3 <= len(pool.nodes(name)) < 200
    assert pool.dags(name)[0]["DAGMan_MaxIdle"] == 1


def test_results_are_right_after_dagman_is_killed_and_with_no_worker_watching(deploy, pool, tmp_path):
    service, gate = deploy(), Gate(pool)
    task = service.task(
        f"{gate.before(2)}echo $1 >out.txt",
        jobs=2,
        JobType={"outputFiles": ["out.txt"]},
        Debug={"extraJDL": ["+CRAB_JobReleaseTimeout = 3"]},
    )
    name = service.submit(task)
    service.until(name, lambda record: record.status == "SUBMITTED")
    service.kill_worker(service.workers[0])
    gate.reached()
    pool.dagman_of(pool.dags(name)[0]).kill()
    gate.open()
    eventually(lambda: pool.dags(name)[0]["JobStatus"] == 4)

    service.start_worker()
    assert service.wait(name)["status"] == "COMPLETED"
    dag = pool.dags(name)[0]
    assert dag["NumJobStarts"] == 2
    assert runs(pool, name, "NumJobStarts", "ExitCode") == [("1", 1, 0), ("2", 1, 0)]
    assert pool.nodes(name)[1]["QDate"] - dag["QDate"] >= 6
    eventually(lambda: pool.dags(name)[0].get("CRAB_RoundCollected"))
    for action in ("Remove", "RemoveX"):
        pool.act(dag["schedd"], action, f"ClusterId == {dag['ClusterId']}")
    service.cli("getoutput", name, "--out", tmp_path / "out")
    assert (tmp_path / "out/out_2.txt").read_text() == "2\n"


@pytest.mark.long
def test_the_removal_of_a_dag_that_has_completed_is_no_kill(deploy, pool):
    service, gate = deploy(), Gate(pool)
    name = service.submit(service.task(gate.wait))
    service.until(name, lambda record: record.counts == {"running": 1})
    service.kill_worker(service.workers[0])
    gate.open()
    [dag] = eventually(lambda: [dag for dag in pool.dags(name) if dag["JobStatus"] == 4], "the DAG's end")
    assert pool.act(dag["schedd"], "Remove", f"ClusterId == {dag['ClusterId']}") == 1
    service.start_worker()
    assert service.wait(name)["status"] == "COMPLETED"
