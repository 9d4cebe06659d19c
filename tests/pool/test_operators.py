"""What operators do to DAGs and to Redis, judged by what the schedds show."""

import shutil
import signal
from collections import Counter

import pytest

from tests.support.gate import Gate
from tests.support.waiting import eventually
from worker.api import Expr
from worker.model.waiting import Waiting, waiting_for
from worker.store.restarts import unknown_dags

OUTPUT = {"outputFiles": ["out.txt"]}
WRITE = "echo $1 > out.txt"


def successes(pool, name):
    return Counter(
        ad["CRAB_Id"] for ad in pool.nodes(name) if (ad["JobStatus"], ad.get("ExitCode")) == (4, 0)
    )


def outputs(service, name):
    service.cli("getoutput", name, "--out", service.folder / name)
    return sorted(int(path.read_text()) for path in (service.folder / name).glob("out_*.txt"))


@pytest.mark.parametrize("stop", ["Hold", "Remove"])
def test_jobs_that_succeeded_before_any_script_saw_them_are_finished(deploy, pool, stop):
    service, gate, late = deploy(), Gate(pool), Gate(pool)
    script = f"{WRITE}; if [ $1 = 4 ]; then {late.wait} else {gate.wait} fi"
    name = service.submit(service.task(script, jobs=4, JobType=OUTPUT))
    gate.reached(3)
    late.reached(1)
    [dag] = pool.dags(name)
    dagman, this = pool.dagman_of(dag), f"ClusterId == {dag['ClusterId']}"
    with pool.frozen(dagman):
        gate.open(3)
        eventually(lambda: len(successes(pool, name)) == 3)
        pool.act(dag["schedd"], stop, this)
    if stop == "Hold":
        record = service.until(name, lambda record: record.rounds[0].paused)
        assert [kind for kind, _ in waiting_for(record)] == [Waiting.RELEASE]
        pool.act(dag["schedd"], "Release", this)
    else:
        assert service.wait(name)["counts"] == {"finished": 3, "killed": 1}
        service.cli("resubmit", name)
    late.open()
    assert service.wait(name)["status"] == "COMPLETED"
    assert successes(pool, name) == Counter("1234")
    assert (len(pool.dags(name)), len(pool.nodes(name))) == ((1, 4) if stop == "Hold" else (2, 5))
    assert outputs(service, name) == [1, 2, 3, 4]


@pytest.mark.long
def test_the_shutdown_procedure_of_crab_leaves_running_jobs_running(deploy, pool):
    service, gate = deploy(), Gate(pool)
    name = service.submit(service.task(gate.wait, jobs=2))
    gate.reached(2)
    [dag] = pool.dags(name)
    schedd, this = dag["schedd"], f"ClusterId == {dag['ClusterId']}"
    service.services.condor.edit(schedd, Expr(this), "HoldKillSig", signal.SIGKILL.name)
    pool.act(schedd, "Hold", this)
    service.until(name, lambda record: record.rounds[0].paused)
    gate.open(2)
    service.until(name, lambda record: record.rounds[0].paused and record.counts == {"finished": 2})
    assert not service.store.get(name).ended

    service.services.condor.edit(schedd, Expr(this), "HoldKillSig", signal.SIGUSR1.name)
    pool.act(schedd, "Release", this)
    assert service.wait(name)["status"] == "COMPLETED"
    assert [(ad["ExitCode"], ad["NumJobStarts"]) for ad in pool.nodes(name)] == [(0, 1)] * 2
    assert len(pool.dags(name)) == 1


def test_a_restored_redis_catches_up_before_it_acts(deploy, pool):
    service, gate = deploy(), Gate(pool)
    redis, data = service.redis, service.folder / "redis"

    def with_redis_stopped(work):
        service.kill_worker(service.workers.pop())
        redis.process.kill()
        redis.process.wait()
        work()
        redis.revive()
        redis.wait_until(redis.answers)

    first_time_fails = f"""{WRITE}; grep -q '"round": 0' job.json && [ $1 = 2 ] && exit 7; true"""
    failed = service.submit(service.task(first_time_fails, jobs=2, JobType=OUTPUT))
    assert service.wait(failed)["status"] == "FAILED"
    large = service.task(
        f"{gate.wait}{WRITE}; head -c 2000000 /dev/urandom > big", JobType={"outputFiles": ["out.txt", "big"]}
    )
    running, killed = service.submit(large), service.submit(service.task("sleep 600"))
    for name in (running, killed):
        service.until(name, lambda record: record.status == "SUBMITTED")
    service.kill_worker(service.workers[-1])
    gate.open()
    new = service.submit(service.task(WRITE, JobType=OUTPUT))
    with_redis_stopped(
        lambda: shutil.copytree(data, service.folder / "copy", ignore=shutil.ignore_patterns("*.sock"))
    )

    service.start_worker()
    service.cli("resubmit", failed)
    service.cli("kill", killed)
    forgotten = service.submit(service.task())
    names = (failed, running, killed, new)
    ends = [service.wait(name)["status"] for name in (*names, forgotten)]
    assert ends == ["COMPLETED", "COMPLETED", "KILLED", "COMPLETED", "COMPLETED"]
    eventually(
        lambda: all(dag.get("CRAB_RoundTidied") for name in (*names, forgotten) for dag in pool.dags(name))
    )
    spool = pool.folder / pool.dags(running)[0]["Iwd"].removeprefix("/pool/")
    eventually(lambda: (spool / "jobs/result.1.0.zip").stat().st_size < 100, "the spool folder to be freed")
    assert not (spool / "sandbox.tar.gz").exists()

    def restore():
        shutil.rmtree(data / "appendonlydir")
        shutil.copytree(service.folder / "copy/appendonlydir", data / "appendonlydir")

    with_redis_stopped(restore)
    assert [service.store.get(name).status for name in names] == ["FAILED", "SUBMITTED", "SUBMITTED", "NEW"]
    service.cli("resubmit", failed)
    service.start_worker()
    assert [service.wait(name)["status"] for name in names] == ends[:4]
    assert [successes(pool, name) for name in names] == [Counter(ids) for ids in ("12", "1", "", "1")]
    assert [len(pool.dags(name)) for name in names] == [2, 1, 1, 1]
    assert [outputs(service, name) for name in (failed, running, new)] == [[1, 2], [1], [1]]
    assert forgotten in {dag.task for dag in unknown_dags(service.services.redis)}
