"""One task's trouble is that task's alone, and its status says what it is."""

import pytest

from tests.support.gate import Gate
from tests.support.pool import ONE
from tests.support.waiting import eventually
from worker.api import report_of
from worker.model.exit_codes import RESULT_LOST
from worker.model.waiting import Waiting, waiting_for

MANY_LUMIS = (
    """python3 -c 'import json; lumis = [[n, n] for n in range(1, 100000, 2)]; """
    """json.dump({"lumis": {"1": lumis}}, open("progress.json", "w"))'"""
)


def kinds(record):
    return [kind for kind, _ in waiting_for(record)]


def test_a_bad_record_a_broken_store_a_lost_result_and_a_huge_report(deploy, pool):
    service = deploy({"schedds": {"weights": {ONE: 1}}})
    redis, store = service.services.redis, service.folder / "home/artifacts"
    gate = Gate(pool)
    bad, unstored, killed = (service.submit(service.task(job)) for job in (gate.wait, gate.wait, "sleep 600"))
    for name in (bad, unstored, killed):
        service.until(name, lambda record: record.step.parked and record.status == "SUBMITTED")
    whole = redis.hget(f"tw:task:{bad}", "record")
    redis.hset(f"tw:task:{bad}", "record", whole[:50])
    for name in (unstored, killed):
        (store / name).rename(service.folder / name)
        (store / name).touch()
    huge = service.submit(service.task(MANY_LUMIS))
    gate.open(2)

    service.until(killed, lambda record: "running" in record.counts)
    service.cli("kill", killed)
    assert service.wait(killed)["status"] == "KILLED" and not pool.live(killed)
    record = service.until(unstored, lambda record: Waiting.RESULTS in kinds(record))
    assert "The artifact store failed" in waiting_for(record)[0][1] and record.counts == {"transferring": 1}
    assert service.wait(huge)["status"] == "COMPLETED"
    assert redis.memory_usage(f"tw:jobs:{huge}:0") < 5000
    record, nodes = service.store.snapshot(huge)
    assert len(report_of(service.services.artifacts.of(huge), nodes[0]["1"].attempts[0]).lumis[1]) == 50_000
    assert list(service.store.unreadable()) == [bad] and huge in service.cli("list").stdout

    spool = pool.folder / pool.dags(bad)[0]["Iwd"].removeprefix("/pool/")
    eventually(lambda: pool.dags(bad)[0]["JobStatus"] == 4)
    (spool / "jobs/result.1.0.zip").unlink()
    service.cli("repair", bad, "--yes")
    for name in (unstored, killed):
        (store / name).unlink()
        (service.folder / name).rename(store / name)
    status = service.wait(bad)
    assert (status["status"], status["jobs"][0]["exit_code"]) == ("FAILED", RESULT_LOST)
    assert service.wait(unstored)["status"] == "COMPLETED"
    assert "Job 1 of" in service.cli("getlog", unstored, "--jobids", "1").stdout
    service.until(killed, lambda record: not record.files_on_their_way)
    assert "Job 1 of" in service.cli("getlog", killed, "--jobids", "1").stdout
    assert service.store.held_up() == [] and service.store.unreadable() == {}
    assert len(pool.nodes(bad)) == 1 and service.store.sizes([f"tw:seats:{ONE}", "tw:status:SUBMITTED"]) == [
        0,
        0,
    ]
    assert "needs no repair" in service.cli("repair", bad, "--yes", check=2).stderr

    # Without its copy, a task is rebuilt from its schedd. Its result stays, although the schedd has lost it.
    def lose_record_and_copy(name):
        redis.hset(f"tw:task:{name}", "record", b"{")
        redis.delete(f"tw:copy:record:{name}")

    accepted = service.store.snapshot(huge)[1]
    lose_record_and_copy(huge)
    assert "rebuilt and killed" in service.cli("repair", huge, "--yes").stdout
    assert service.wait(huge)["status"] == "KILLED" and service.store.snapshot(huge)[1] == accepted
    service.cli("resubmit", huge, "--wait")
    redis.set(f"tw:jobs:{huge}:0", "of the wrong type")
    service.cli("repair", huge, "--yes")
    assert service.wait(huge)["counts"] == {"finished": 1}

    lose_record_and_copy(unstored)
    for action in ("Remove", "RemoveX"):
        pool.act(ONE, action, f'CRAB_ReqName =?= "{unstored}"')
    eventually(lambda: not pool.queue(f'CRAB_ReqName =?= "{unstored}"', ["ClusterId"]))
    assert "they would run again" in service.cli("repair", unstored, "--yes", check=2).stderr


@pytest.mark.long
def test_a_task_has_few_live_dags(deploy, pool):
    service = deploy({"jobs": {"max_live_rounds": 2}})
    script = """grep -q '"round": 0' job.json && [ $1 != 3 ] && exit 7; sleep 600"""
    name = service.submit(service.task(script, jobs=3))
    service.until(name, lambda record: record.counts.get("failed") == 2)
    for job_id in "12":
        service.cli("resubmit", name, "--jobids", job_id)
    record = service.until(name, lambda record: "2 running DAGs" in record.note)
    assert kinds(record) == [Waiting.ACTION] and len(pool.dags(name)) == 2

    eventually(lambda: pool.dags(name)[1].get("NumJobStarts"))
    service.cli("kill", name, "--jobids", "1")
    eventually(lambda: len(pool.dags(name)) == 3)


@pytest.mark.long
def test_results_that_miss_their_deadline_arrive_and_the_schedd_is_not_blamed(deploy, pool):
    service = deploy({"schedds": {"transfer_deadline_s": 0.05, "look_interval_s": 0.5}})
    large = service.task("head -c 20000000 /dev/urandom > big", jobs=2, JobType={"outputFiles": ["big"]})
    slow, small = service.submit(large), service.submit(service.task())
    assert [service.wait(name)["status"] for name in (small, slow)] == ["COMPLETED"] * 2
    assert "no answer within" in service.store.log(slow) and "answers again" not in service.worker_log()
    service.cli("getoutput", slow, "--out", service.folder / "out")
    assert [path.stat().st_size for path in (service.folder / "out").glob("big*")] == [20_000_000] * 2
