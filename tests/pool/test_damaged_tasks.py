"""No recurring action lets a damaged task hold up a healthy one. A new action is found by its entry point."""

from contextlib import closing

from structlog.testing import capture_logs

from tests.support.crabserver.fixtures import crabserver as crabserver
from tests.support.pool import ONE
from tests.support.stored_tasks import add
from tests.support.waiting import eventually
from worker.contracts.registry import RECURRING
from worker.services import Services
from worker.store import keys

IDLE = {"Ads": {"TestStayIdle": True}, "Debug": {"scheddName": ONE}}
DAMAGES = {
    "record": lambda redis, name: redis.hset(keys.task(name), "record", "{"),
    "request": lambda redis, name: redis.hset(keys.task(name), "request", "{"),
    "task_key": lambda redis, name: redis.set(keys.task(name), "text"),
    "jobs_key": lambda redis, name: redis.set(keys.jobs(name, 0), "text"),
    "log_key": lambda redis, name: redis.set(keys.log(name), "text"),
}
QUEUES = (keys.DUE, keys.ENDED, keys.OUTBOX, keys.WAITING, keys.HELD_UP, keys.TO_COLLECT, keys.TO_DELIVER)


def put_first(redis, names):
    for key in (*QUEUES, keys.queue(ONE), keys.watched(ONE), keys.in_status("SUBMITTED")):
        redis.zadd(key, dict.fromkeys(names, 0))
    for key in (keys.BEHIND, keys.EXPLAINED):
        redis.sadd(key, *names)


def test_every_recurring_action_serves_a_healthy_task_beside_damaged_ones(deploy, pool, crabserver):
    service = deploy({**crabserver.settings(), "engine": {"grace_s": 2}})
    services, redis = service.services, service.services.redis
    with_dags = {kind: service.submit(service.task(**IDLE)) for kind in DAMAGES}
    for name in with_dags.values():
        service.until(name, lambda record: record.status == "SUBMITTED")
    service.kill_worker(service.workers[0])
    for kind, name in with_dags.items():
        DAMAGES[kind](redis, name)
    unreadable = [with_dags["record"], with_dags["task_key"]]
    for number in range(20):  # more than any action takes at once
        unreadable.append(name := f"0:damaged{number}")
        add(services, name)
        DAMAGES["record" if number % 2 else "task_key"](redis, name)
    pool.act(ONE, "Remove", f'CRAB_ReqName =?= "{with_dags["jobs_key"]}"')
    pool.act(ONE, "Remove", f'CRAB_ReqName =?= "{with_dags["log_key"]}"')

    in_worker = Services(service.settings, in_worker=True)
    with capture_logs(), closing(in_worker.condor):
        for name in RECURRING.entries():
            put_first(redis, unreadable)
            action = in_worker.plugin(RECURRING, name)
            for subject in action.subjects(in_worker):
                action.run(in_worker, subject)

    put_first(redis, unreadable)
    add(services, "1:expired", 41)
    healthy = service.submit(service.task(Debug={"scheddName": ONE}))
    assert redis.delete(*redis.keys("celery*"))  # its message is lost
    service.start_worker()
    ended = service.until(healthy, lambda record: record.ended and not record.files_on_their_way)
    assert ended.status == "COMPLETED"
    eventually(lambda: pool.dags(healthy)[0].get("CRAB_RoundTidied"), service.worker_log)
    eventually(lambda: "1:expired" not in services.artifacts.tasks(), service.worker_log)
    assert "Unexpected error" not in service.worker_log()
    assert redis.exists(*map(keys.task, unreadable)) == len(unreadable)
