"""What it costs to explain idle jobs, and which task they wait for. The rest is tested on a pool."""

import time
from unittest.mock import patch

from actions.recurring import idle_jobs
from tests.support import made_up
from tests.support.desk import Desk
from worker.api import JobState, Node, Resources, RoundState, Status, replace
from worker.contracts.storage import Write
from worker.engine import steps
from worker.model.history import with_jobs
from worker.store import keys


def test_only_the_idle_jobs_are_read_and_a_damaged_task_is_passed_over(tmp_path, redis_url, monkeypatch):
    desk = Desk(tmp_path, redis_url, monkeypatch)
    name = desk.submit("large", jobs=1000)
    planned, (_, nodes) = desk.planned(name)
    nodes = {
        job_id: replace(node, state=JobState.IDLE if job_id in ("7", "9") else JobState.RUNNING, since=number)
        for number, (job_id, node) in enumerate(nodes.items())
    }

    def running(record):
        record = replace(record, status=Status.SUBMITTED, rounds=planned.rounds)
        record = with_jobs(record.with_round(0, state=RoundState.STARTED), 0, nodes, nodes)
        return Write(record, {0: nodes}, corrects=True)

    desk.store.update(name, running)
    desk.services.redis.zadd(keys.in_status(Status.SUBMITTED), {"damaged": 1})
    desk.services.redis.set(keys.task("damaged"), "no hash")

    with (
        patch.object(desk.store, "_loaded", wraps=desk.store._loaded) as loaded,
        patch.object(idle_jobs, "survey", wraps=idle_jobs.survey) as surveyed,
    ):
        idle_jobs.ExplainIdleJobs().run(desk.services, "")
    assert [call.args[1] for call in loaded.call_args_list].count("jobs") == 2
    assert [group.job_ids for group in surveyed.call_args.args[1]] == [["7", "9"]]


def test_a_task_behind_another_of_its_user_says_so_at_once_and_until_it_is_first(
    tmp_path, redis_url, monkeypatch
):
    desk, now = Desk(tmp_path, redis_url, monkeypatch), time.time()

    def task(request, idle_s, priority=0, user="alice", schedd=made_up.ONE, running=0):
        idle = Node(asked=Resources(priority=priority), state=JobState.IDLE, since=now - idle_s)
        jobs = [idle, *[made_up.job("running")] * running]
        name = made_up.task(desk.services, made_up.name_of(request, user), Status.SUBMITTED, jobs)
        desk.store.update(name, lambda record: record.with_round(0, schedd=schedd))
        return name

    def said():
        idle_jobs.ExplainIdleJobs().run(desk.services, "")
        records = desk.store.get_many(desk.store.names())
        return {record.name: record.idle_reason for record in records if record.idle_reason}

    first, later = task("first", 20, running=2), task("later", 10, running=2)
    larger, humble = task("larger", 30, running=4), task("humble", 50, priority=-1)
    task("small", 5)
    task("urgent", 5, priority=1)
    task("fits_nowhere", 90)
    task("bobs", 5, user="bob")
    task("elsewhere", 5, schedd=made_up.TWO)
    reasons = said()
    assert reasons.keys() == {later, larger, humble}
    assert f"behind those of {first}, which were queued earlier" in reasons[later]
    assert f"behind those of {first}, which are fewer" in reasons[larger]
    assert f"behind those of {first}, which have a higher priority" in reasons[humble]
    assert reasons[later].split(":")[0] in desk("status", later).out

    for name in (first, later, larger):
        desk.store.update(name, lambda record: steps.end(record, Status.COMPLETED))
    assert said() == {}
