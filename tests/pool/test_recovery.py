"""Celery, Redis and the workers under faults."""

import time

import pytest

from tests.support.celery_events import celery_events
from tests.support.pool import ONE
from tests.support.waiting import eventually
from worker.model.request import Submitter

IDLE = {"TestStayIdle": True}
BRIEF = {"lease_s": 3, "grace_s": 3}


def submitted(service, name):
    return service.until(name, lambda record: record.status == "SUBMITTED")


def refused_at_first(service):
    return service.submit(service.task(Ads={"TestRefusedAt": ONE}, Debug={"scheddName": ONE}))


def test_each_link_is_a_celery_task_and_a_long_countdown_gives_one_retry(deploy):
    policy = {"DagmanSubmitter": {"max_retry": 2, "retry_interval": [9, 3600]}}
    service = deploy({"retries": policy, "engine": {"visibility_timeout_s": 2, "processes": 1}})
    events = celery_events(service)
    name = refused_at_first(service)
    service.until(name, lambda record: record.step.attempt >= 1)
    other = service.submit(service.task(Ads=IDLE))
    submitted(service, other)  # so the only process is not waiting
    record = service.until(name, lambda record: record.step.attempt == 2)
    seen = len(events)
    eventually(lambda: sum(name in event.get("args", "") for event in events[seen:]) >= 3, "redeliveries")

    assert record.step.due - time.time() > 3400
    first, second = (event.time for event in record.events if "will try again" in event.text)
    assert second - first > 8.5
    assert service.services.stats.get(ONE).failures == 2
    links = [event for event in events if event["type"] == "task-received" and name in event["args"]]
    assert list(dict.fromkeys(event["name"] for event in links)) == [
        *("taskworker.start", "Splitter", "SiteMatcher", "DagmanCreator", "DagmanSubmitter")
    ]
    assert all(len(event["args"]) < 100 for event in links)
    retries = [event for event in events if event["type"] == "task-retried"]
    assert len(retries) == 2 and "takes no more today" in retries[0]["exception"]


def test_a_task_survives_sigkill_of_redis_and_workers_survive_its_restart(deploy, pool):
    service = deploy({"engine": BRIEF, "max_retry": 1, "retry_interval": [600]}, worker=False)
    name = service.cli("submit", service.task(Ads=IDLE)).stdout.strip()

    def restart_redis():
        service.redis.process.kill()
        service.redis.process.wait()
        time.sleep(1)
        service.redis.revive()
        service.redis.wait_until(service.redis.answers)

    restart_redis()
    worker = service.start_worker()
    submitted(service, name)
    # With a waiting retry in its hands, an unpatched worker exits when Redis goes away.
    service.until(refused_at_first(service), lambda record: record.step.attempt == 1)
    restart_redis()
    later = service.submit(service.task(Ads=IDLE))
    eventually(lambda: worker.process.poll() is not None or service.store.get(later).status == "SUBMITTED")
    assert worker.process.poll() is None
    assert len(pool.dags(name)) == len(pool.dags(later)) == 1


def test_lost_and_repeated_messages_give_one_submission(deploy, pool):
    service = deploy({"engine": BRIEF}, worker=False)
    lost = service.submit(service.task(Ads=IDLE))
    for queue in service.services.redis.keys("celery*"):
        service.services.redis.delete(queue)
    assert service.services.dispatcher.backlog() == 0
    service.start_worker()
    service.start_worker()
    repeated = service.submit(service.task(Ads=IDLE))
    while (record := service.store.get(repeated)).status != "SUBMITTED":
        for _ in range(3):
            service.services.dispatcher.publish(record)
        time.sleep(0.05)
    submitted(service, lost)
    eventually(lambda: service.services.dispatcher.backlog() == 0)

    assert len(pool.dags(lost)) == len(pool.dags(repeated)) == 1
    assert "it had not started" in service.store.log(lost)
    stats = service.services.stats.get_many(service.services.directory.listed())
    assert sum(schedd.successes for schedd in stats.values()) == 2


@pytest.mark.long
def test_another_worker_takes_over_from_one_that_died_with_the_default_timings(deploy, pool):
    service = deploy(worker=False)
    first = service.start_worker("tests.support.faulty_worker")
    name = service.submit(service.task(Ads=IDLE, General={"requestName": "stall-after-submit"}))
    eventually((service.settings.home_path / "faults" / name).exists)
    service.kill_worker(first)
    service.start_worker()

    submitted(service, name)
    assert "its process fell silent" in service.store.log(name)
    engine = type(service.settings.engine)()
    assert 2 * engine.lease_s + engine.reconcile_interval_s < 60
    eventually(lambda: [dag["JobStatus"] for dag in pool.live(name)] == [1])


def test_a_kill_overtakes_a_backlog_and_the_workers_settings_decide_on_access(deploy):
    service = deploy({"engine": {"processes": 1}}, worker=False)
    task = service.task(Ads=IDLE)
    backlog = [service.submit(task) for _ in range(15)]
    banned = service.submit(task, user=Submitter(name="mallory"))
    service.cli("kill", backlog[-1])
    service.start_worker(TASKWORKER_ACCESS__BANNED_USERS='["mal*"]')

    killed = service.until(backlog[-1], lambda record: record.ended)
    assert (killed.status, killed.rounds) == ("KILLED", ())
    assert killed.updated < submitted(service, backlog[0]).events[1].time
    status = service.wait(banned)
    assert status["status"] == "SUBMITREFUSED" and "banned" in status["failure"]


def test_old_records_and_artifacts_expire_and_live_ones_stay(deploy):
    service = deploy({"engine": {"keep_days": 0}})
    old, live = (service.submit(service.task(Ads=IDLE)) for _ in range(2))
    submitted(service, old)
    service.services.commands.kill(old)

    eventually(lambda: service.services.artifacts.tasks() == [live])
    assert service.store.names() == [live]
    assert service.services.redis.keys(f"*{old}*") == [f"tw:deleted:{old}".encode()]
