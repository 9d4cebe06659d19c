"""Users kill tasks and jobs, and an administrator removes a DAG."""

import time

import pytest

from tests.stock.evidence import PROMPTLY_S, ends, restart_of, signatures, signing_task, until_ends
from tests.support.gate import Gate
from tests.support.waiting import eventually

ONE_ENDED = [("1", 0, 0), ("2", 0, "in the queue"), ("3", 0, "in the queue")]
STOPPED = [("1", 0, 0), ("2", 0, "removed"), ("3", 0, "removed")]
MENDED = [("1", 0, 0), ("2", 0, "removed"), ("2", 1, 0), ("3", 0, "removed"), ("3", 1, 0)]


def under_way(service, pool, gate):
    """Return a task whose job 1 has ended, while jobs 2 and 3 wait at the gate."""
    script = f"[ $1 = 1 ] || grep -qx 'CRAB_Attempt = 1' $_CONDOR_JOB_AD || {gate.wait}"
    name = service.submit(signing_task(service, script, 3))
    gate.reached(2)
    until_ends(pool, name, ONE_ENDED)
    return name


def test_a_kill_of_a_task_leaves_nothing_running_and_keeps_what_has_finished(deploy, pool):
    service, gate = deploy(), Gate(pool)
    name = under_way(service, pool, gate)

    assert "KILLED" in service.cli("kill", name, "--wait").stdout
    assert pool.live(name) == gate.waiting() == []
    assert ends(pool, name) == STOPPED and signatures(service, name) == {"1": 0}
    assert service.job_states(name) == {"1": "finished", "2": "killed", "3": "killed"}

    service.cli("resubmit", name, "--wait")
    assert ends(pool, name) == MENDED and signatures(service, name) == {"1": 0, "2": 1, "3": 1}


def test_a_kill_of_single_jobs_stops_only_them_and_the_dag_goes_on_at_once(deploy, pool):
    two_at_a_time = {"environment": {"_CONDOR_DAGMAN_MAX_JOBS_SUBMITTED": "2"}}
    service, gate = deploy({"jobs": {"retry_delay_s": 3000}, "schedds": two_at_a_time}), Gate(pool)
    name = service.submit(signing_task(service, f"case $1 in 2) exit 1;; 1 | 3) {gate.wait};; esac", 5))
    gate.reached(2)
    states = {"1": "running", "2": "cooloff", "3": "running", "4": "unsubmitted", "5": "unsubmitted"}
    eventually(lambda: service.job_states(name) == states, lambda: service.job_states(name))

    [dag], asked = pool.dags(name), time.time()
    service.cli("kill", name, "--jobids", "2,4")
    assert restart_of(pool, dag, asked) < PROMPTLY_S
    service.cli("kill", name, "--jobids", "3", "--wait")
    others = [("2", 0, 1), ("3", 0, "removed"), ("5", 0, 0)]
    until_ends(pool, name, [("1", 0, "in the queue"), *others])

    gate.open()
    service.wait(name)
    assert ends(pool, name) == [("1", 0, 0), *others] and pool.nodes(name)[0]["NumJobStarts"] == 1
    assert signatures(service, name) == {"1": 0, "5": 0}
    assert service.job_states(name) == dict.fromkeys("234", "killed") | dict.fromkeys("15", "finished")


@pytest.mark.parametrize("forced", [False, True], ids=["condor_rm", "forcex"])
def test_the_removal_of_a_dag_by_somebody_else_is_a_kill(deploy, pool, forced):
    service, gate = deploy(), Gate(pool)
    name = under_way(service, pool, gate)
    eventually(lambda: service.job_states(name)["1"] == "finished")

    [dag] = pool.dags(name)
    pool.run("root", "condor_rm", dag["ClusterId"])
    if forced:
        pool.run("root", "condor_rm", "-forcex", dag["ClusterId"])
    assert service.wait(name)["status"] == "KILLED"
    eventually(lambda: pool.live(name) == gate.waiting() == [])
    assert ends(pool, name) == STOPPED and signatures(service, name) == {"1": 0}

    service.cli("resubmit", name, "--wait")
    assert ends(pool, name) == MENDED and signatures(service, name).keys() == set("123")
