"""An administrator holds a DAG for a while, or DAGMan or the schedd goes away and comes back."""

import time

import pytest

from tests.stock.evidence import (
    PROMPTLY_S,
    ends,
    restart_of,
    signatures,
    signing_task,
    started_once,
    until_ends,
)
from tests.stock.pool import SCHEDD
from tests.support.gate import Gate
from tests.support.waiting import eventually

TWO_AT_A_TIME = {"schedds": {"environment": {"_CONDOR_DAGMAN_MAX_JOBS_SUBMITTED": "2"}}}
UNDER_WAY = [("1", 0, 0), ("2", 0, "in the queue"), ("3", 0, "in the queue")]


def under_way(service, pool):
    """Job 1 has ended, 2 waits at the early gate and 3 at the late one, and 4 is not submitted."""
    early, late = Gate(pool), Gate(pool)
    name = service.submit(signing_task(service, early.before(2) + late.before(3), 4))
    early.reached()
    late.reached()
    until_ends(pool, name, UNDER_WAY)
    return name, early, late


def assert_each_job_ran_once(service, pool, name):
    assert service.wait(name)["status"] == "COMPLETED"
    assert ends(pool, name) == [(job, 0, 0) for job in "1234"] and started_once(pool, name)
    assert len(pool.dags(name)) == 1 and signatures(service, name) == dict.fromkeys("1234", 0)


def test_after_a_hold_and_a_release_the_dag_goes_on_at_once_and_each_job_runs_once(deploy, pool):
    service = deploy(TWO_AT_A_TIME)
    name, early, late = under_way(service, pool)

    [dag] = pool.dags(name)
    pool.run("root", "condor_hold", dag["ClusterId"])
    eventually(lambda: not pool.processes("condor_dagman"), "DAGMan to end")
    early.open()
    until_ends(pool, name, [("1", 0, 0), ("2", 0, 0), ("3", 0, "in the queue")])
    service.until(name, lambda record: record.rounds[0].paused)

    released = time.time()
    pool.run("root", "condor_release", dag["ClusterId"])
    assert restart_of(pool, dag, released) < PROMPTLY_S
    late.open()
    assert_each_job_ran_once(service, pool, name)


@pytest.mark.parametrize("how", ["condor_restart", "crash"])
def test_jobs_run_on_through_a_restart_of_the_schedd(deploy, pool, how):
    service = deploy(TWO_AT_A_TIME)
    name, early, late = under_way(service, pool)

    [dag], old, asked = pool.dags(name), pool.schedd_process(SCHEDD), time.time()
    if how == "crash":
        old.kill()
    else:
        pool.run("root", "condor_restart", "-daemon", "schedd")
    eventually(lambda: not old.is_running(), "the schedd to end")
    early.open()
    pool.wait_for_schedds()
    assert restart_of(pool, dag, asked) < 2 * PROMPTLY_S  # the master waits before it starts a schedd again
    late.open()
    assert_each_job_ran_once(service, pool, name)


def test_a_dagman_that_crashes_is_back_at_once(deploy, pool):
    service = deploy(TWO_AT_A_TIME)
    name, early, late = under_way(service, pool)

    [dag], crashed = pool.dags(name), time.time()
    pool.dagman_of(dag).kill()
    assert restart_of(pool, dag, crashed) < PROMPTLY_S
    early.open()
    late.open()
    assert_each_job_ran_once(service, pool, name)
