"""A short `make chaos`, and what it has found."""

import random
import time

import pytest

from tests.chaos.data_faults import DataFaults
from tests.chaos.old_faults import OLD_FAULTS, run_with
from tests.chaos.orders import draw
from tests.chaos.run import Chaos, draw_faults
from tests.chaos.spool import SmallSpoolPool
from tests.support.pool import ONE, TWO
from tests.support.service import Service
from tests.support.waiting import eventually


@pytest.fixture
def own_pool(tmp_path):
    pool = SmallSpoolPool(tmp_path / "pool")
    yield pool
    pool.stop()


@pytest.mark.timeout(600)
@pytest.mark.long
def test_the_audit_finds_nothing_after_every_kind_of_fault(own_pool, tmp_path):
    rng = random.Random(2)
    groups, faults = draw(rng, 24, largest=20, aimed_share=0.2), draw_faults(rng, len(DataFaults.KINDS))
    report = Chaos(tmp_path / "service", own_pool, seed=2).run(groups, faults)

    assert not any(report.findings.counts.values()), report
    assert report.outcomes["whole"] and report.outcomes["incomplete"], report
    assert report.counts["resubmits"] and report.counts["recoveries"], report
    assert report.faults.total() >= 20, report


# `make chaos` puts back all of them.
@pytest.mark.long
@pytest.mark.parametrize("name", ["no-commit-step", "lost-result-counts-as-success"])
def test_the_audit_finds_an_old_fault(name, pool, tmp_path):
    report = run_with(name, tmp_path, pool)

    assert report.findings.counts[OLD_FAULTS[name].found_as], report


def test_a_job_never_gets_the_files_of_a_dag_with_its_cluster_id_at_the_other_schedd(own_pool, tmp_path):
    service = Service(tmp_path / "service", own_pool)
    try:
        service.start_worker()
        for _ in range(2):
            idle = service.task("exit 7", Ads={"TestStayIdle": True}, Debug={"scheddName": ONE})
            service.until(service.submit(idle), lambda record: record.status == "SUBMITTED")
        name = service.submit(service.task(Debug={"scheddName": TWO}))
        service.wait(name)
        assert [(node["ClusterId"], node["ExitCode"]) for node in own_pool.nodes(name)] == [(2, 0)]
    finally:
        service.stop()


@pytest.mark.parametrize("lost", ["nodes.log", "nodes.log dagman.out"], ids=["full spool", "dying schedd"])
def test_a_dagman_that_restarts_submits_no_job_again_whose_submit_event_is_lost(lost, deploy, pool):
    service = deploy()
    name = service.submit(service.task("grep -q '^CRAB_Attempt = 1' $_CONDOR_JOB_AD || sleep 300"))
    eventually(lambda: [node for node in pool.nodes(name) if node["JobStatus"] == 2], "the job to run")
    [dag] = pool.dags(name)
    with pool.frozen(dagman := pool.dagman_of(dag)):
        for log in lost.split():
            (pool.folder / dag["Iwd"].removeprefix("/pool/") / f"RunJobs.dag.{log}").write_text("")
        dagman.kill()

    eventually(lambda: len(pool.nodes(name)) > 1 or service.store.get(name).ended, "the restart", 150)
    assert len(pool.nodes(name)) == 1
    assert service.status(name)["status"] == "FAILED" and not pool.live(name)
    service.cli("resubmit", name, "--wait")
    assert [node["CRAB_Attempt"] for node in pool.nodes(name)] == [0, 1]


@pytest.mark.long
def test_a_kill_is_confirmed_if_the_schedd_dies_between_the_removal_of_a_dag_and_its_exit(own_pool, tmp_path):
    service = Service(tmp_path / "service", own_pool)
    try:
        service.start_worker()
        name = service.submit(service.task("sleep 300", Debug={"scheddName": ONE}))
        eventually(
            lambda: [node for node in own_pool.nodes(name) if node["JobStatus"] == 2], "the job to run"
        )
        with own_pool.frozen(own_pool.dagman_of(own_pool.dags(name)[0])):
            service.services.commands.kill(name)
            eventually(lambda: own_pool.nodes(name)[0]["JobStatus"] == 3, "the removal")
            time.sleep(5)  # several looks
            assert "JobFinishedHookDone" not in own_pool.dags(name)[0] and not service.store.get(name).ended
            own_pool.schedd_process(ONE).kill()

        assert service.wait(name, timeout=120)["status"] == "KILLED"
        assert own_pool.dags(name)[0]["CurrentHosts"] == 1 and not own_pool.processes("condor_dagman")
    finally:
        service.stop()
