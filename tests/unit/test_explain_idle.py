"""What it costs to explain idle jobs. What is said of them is tested on a pool."""

from unittest.mock import patch

from actions.recurring import explain_idle
from tests.support.desk import Desk
from worker.api import JobState, RoundState, Status, replace
from worker.contracts.store import Write
from worker.model.progress import with_jobs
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
        patch.object(explain_idle, "survey", wraps=explain_idle.survey) as surveyed,
    ):
        explain_idle.ExplainIdleJobs().run(desk.services, "")
    assert [call.args[1] for call in loaded.call_args_list].count("jobs") == 2
    assert [group.job_ids for group in surveyed.call_args.args[1]] == [["7", "9"]]
