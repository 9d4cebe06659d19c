"""A short `make chaos`, and what it has found."""

import pytest

from tests.chaos.faults import Faults
from tests.chaos.run import Chaos
from tests.support.pool import ONE, TWO, RealPool
from tests.support.service import Service


@pytest.fixture
def own_pool(tmp_path):
    pool = RealPool(tmp_path / "pool")
    yield pool
    pool.stop()


@pytest.mark.timeout(600)
def test_the_audit_finds_nothing_after_every_kind_of_fault(own_pool, tmp_path):
    chaos = Chaos(tmp_path / "service", own_pool, seed=2, aimed_share=0.2, largest=20)
    report = chaos.run(tasks=24, faults=len(Faults.KINDS))

    assert not any(report.findings.counts.values()), report
    assert report.statuses["COMPLETED"] and report.statuses["KILLED"] and report.resubmits
    assert report.faults.total() >= 8


def test_the_audit_fails_without_the_commit_step(pool, tmp_path):
    chaos = Chaos(tmp_path, pool, seed=1, app="tests.chaos.without_commit", aimed_share=1)
    findings = chaos.run(tasks=1, faults=0).findings

    assert findings.rounds_with_two_dags
    assert findings.twice_at_once or findings.again_after_finishing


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
