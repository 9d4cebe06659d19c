"""A task of several rounds on a real pool, with a small one of the same user beside it."""

from tests.support.gate import Gate
from tests.support.pool import ONE
from tests.support.waiting import eventually


def test_a_small_task_does_not_wait_for_the_queued_jobs_of_a_large_one(deploy, pool):
    service = deploy({"limits": {"max_round_jobs": 5}, "schedds": {"weights": {ONE: 1}}})
    gate, one_slot = Gate(pool), {"whitelist": ["T2_XX_Small"]}
    large = service.submit(service.task(gate.before(1), jobs=11, Site=one_slot))
    record = service.until(large, lambda r: r.counts == {"running": 1, "idle": 9, "unsubmitted": 1})
    assert [round_.state for round_ in record.rounds] == ["started", "started", "waiting"]
    small = service.submit(service.task(jobs=2, Site=one_slot))
    service.until(small, lambda record: record.counts == {"idle": 2})
    gate.open()
    assert [service.wait(name)["status"] for name in (small, large)] == ["COMPLETED"] * 2

    jobs = f'CRAB_DAGType == "Job" && member(CRAB_ReqName, {{"{small}", "{large}"}})'
    eventually(lambda: not pool.queue(jobs, ["ClusterId"]))
    ended = pool.history(jobs, ["CRAB_ReqName", "CRAB_Id"], [ONE])[::-1]
    assert sorted(int(ad["CRAB_Id"]) for ad in ended if ad["CRAB_ReqName"] == large) == list(range(1, 12))
    order = ["small" if ad["CRAB_ReqName"] == small else ad["CRAB_Id"] for ad in ended]
    assert "small" not in order[8:], order
