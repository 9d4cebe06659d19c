"""Tasks that nobody disturbs."""

import json

from tests.stock.evidence import ends, signatures, signing_task, started_once
from tests.stock.pool import SCHEDD
from tests.support.service import EXAMPLES, clean_environment, run_cli
from tests.support.waiting import eventually


def test_the_first_example_runs_with_no_setting_but_the_pools_address(pool, tmp_path):
    env = clean_environment(
        TASKWORKER_HOME=tmp_path / "home",
        TASKWORKER_COLLECTOR=pool.collector,
        TASKWORKER_CONDOR_CONFIG=pool.client_config,
        TASKWORKER_SCHEDDS__WEIGHTS=json.dumps({SCHEDD: 1}),
    )
    run_cli("run", EXAMPLES / "dimuon/task.toml", "--out", tmp_path / "out", env=env)

    [dag] = pool.ever('CRAB_DAGType =?= "BASE" && regexp("_dimuon$", CRAB_ReqName)')
    assert (dag["Owner"], dag["ExitCode"]) == ("crab", 0)
    assert ends(pool, dag["CRAB_ReqName"]) == [(str(job), 0, 0) for job in range(1, 9)]
    assert started_once(pool, dag["CRAB_ReqName"])
    parts = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("mass_*.json")]
    assert [part["events"] for part in parts] == [10_000] * 8
    assert len({tuple(part["counts"]) for part in parts}) == 8


def test_a_retry_waits_for_its_delay_and_a_resubmit_runs_only_the_failed_jobs(deploy, pool):
    service = deploy({"jobs": {"retry_delay_s": 5, "retries": 1}})
    script = "case $1.$CRAB_Retry in 2.0 | 3.[01]) exit 1;; 4.0) exit 7;; esac"
    name = service.submit(signing_task(service, script, 4))
    assert service.wait(name)["status"] == "FAILED"
    first = [("1", 0, 0), ("2", 0, 1), ("2", 0, 0), ("3", 0, 1), ("3", 0, 1), ("4", 0, 7)]
    assert ends(pool, name) == first
    failed, retry = (ad for ad in pool.nodes(name) if ad["CRAB_Id"] == "2")
    assert retry["QDate"] - failed["CompletionDate"] >= 5
    assert [ad["JobExitCode"] for ad in pool.nodes(name) if ad["CRAB_Id"] == "4"] == [7]
    assert signatures(service, name) == {"1": 0, "2": 1}

    service.cli("resubmit", name, "--maxmemory", 700, "--wait")
    assert ends(pool, name) == [*first[:5], ("3", 1, 0), ("4", 0, 7), ("4", 1, 0)]
    assert [ad["RequestMemory"] for ad in pool.nodes(name) if ad["CRAB_Attempt"]] == [700, 700]
    assert signatures(service, name) == {"1": 0, "2": 1, "3": 2, "4": 1}
    assert started_once(pool, name) and not pool.live(name)


def test_a_pack_keeps_its_finished_jobs_through_an_eviction_and_a_kill(deploy, pool):
    service = deploy()
    script = """grep -q '"round": 0' job.json && case $1 in 2) exit 1;; 3) exec sleep 600;; esac"""
    name = service.submit(signing_task(service, script, 5, jobsPerSlot=5))
    late = service.task(
        jobs=3, JobType={"jobsPerSlot": 3}, Debug={"extraJDL": ["+CRAB_JobReleaseTimeout = 20"]}
    )
    late = service.submit(late)
    service.until(late, lambda record: record.rounds and record.rounds[0].state == "started")
    service.cli("kill", late, "--jobids", 3)
    eventually(lambda: any(process.cmdline() == ["sleep", "600"] for process in pool.processes("sleep")))
    pool.act(SCHEDD, "Vacate", f'CRAB_DAGType =?= "Job" && CRAB_ReqName =?= "{name}"')

    assert service.wait(name)["status"] == "COMPLETED"
    assert ends(pool, name) == [("1", 0, "removed"), ("2", 1, 0), ("3", 1, 0), ("4", 1, 0)]
    assert signatures(service, name) == {"1": 0, "2": 1, "3": 0, "4": 0, "5": 0}
    assert started_once(pool, name)
    assert service.wait(late)["counts"] == {"finished": 2, "killed": 1} and ends(pool, late) == [("1", 1, 0)]
