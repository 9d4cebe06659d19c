"""`abandon` moves on every task that a schedd holds up."""

from worker.api import RoundState, Status, replace
from worker.engine import steps
from worker.model.waiting import FOR_JOBS
from worker.store import keys
from worker.store.restarts import Restarts


def at(desk, schedd, request, **round_):
    name = desk.play(desk.submit(request), 0)

    def waiting(record):
        record = replace(record.with_round(0, schedd=schedd, cluster=1, **round_), status=Status.SUBMITTED)
        return steps.park(steps.follow(record, desk.services.settings), "Following the jobs.", None, FOR_JOBS)

    desk.store.update(name, waiting)
    return name


def test_it_takes_each_task_with_anything_left_there(desk):
    damaged = at(desk, "gone", "damaged", state=RoundState.STARTED)
    live = at(desk, "gone", "live", state=RoundState.STARTED)
    uncollected = at(desk, "gone", "uncollected", ids={"uncollected": "1"})
    others = [at(desk, "gone", "collected"), at(desk, "well", "elsewhere", ids={"uncollected": "1"})]
    before = desk.store.get_many(others)
    desk.services.redis.set(keys.task(damaged), "text")
    assert "answers" in desk("abandon", "gone", "--yes", status=2).err
    assert "not among the schedds" in desk("abandon", "mistyped", "--yes", status=2).err

    desk.services.stats.set_unreachable("gone", "No answer.", silent=True)
    assert f"{damaged} cannot be read" in desk("abandon", "gone", "--yes", status=1).err
    for record in map(desk.store.get, (live, uncollected)):
        assert record.rounds[0].state is RoundState.ABANDONED and not record.step.parked
    assert desk.store.get_many(others) == before


def test_a_task_that_may_be_behind_is_recovered_only_after_it(desk):
    name = desk.play(desk.submit("a"), 3)
    redis = desk.services.redis
    redis.sadd(keys.SCHEDDS, "gone")
    redis.zadd(keys.ALL, {name: 1})  # older than this start of Redis
    assert "gone does not answer" in desk("recover", name, status=2).err
    desk("abandon", "gone", "--yes")
    desk("recover", name)


def test_a_schedd_is_in_doubt_from_a_start_of_redis_until_a_look(desk):
    redis, new = desk.services.redis, desk.submit("new")
    restarts, both = Restarts(redis), {"one", "two"}
    redis.zadd(keys.ALL, {"old": 1})
    redis.hset(keys.COMPARED, "one", 2)
    assert (restarts.in_doubt("old", both), restarts.in_doubt(new, both)) == (both, set())
    restarts.note_compared("one")
    assert restarts.in_doubt("old", both) == {"two"}

    Restarts(redis).note_behind(["old"])
    restarts.note_abandoned("two")
    assert restarts.in_doubt("old", both) == {"one"}
    restarts.note_compared("two")
    assert restarts.in_doubt("old", both) == both
