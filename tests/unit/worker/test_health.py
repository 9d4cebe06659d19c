"""What is judged from each kind of evidence in a real Redis. tests/pool/test_health.py has real workers."""

import socket
import time

import pytest

from tests.support import made_up
from tests.support.made_up import ONE, TWO, name_of, task
from worker.contracts.condor import Listing
from worker.health import Kind, Level, health
from worker.model.base import dump, replace
from worker.model.record import Step
from worker.model.states import Command, Status
from worker.store import heartbeats, keys
from worker.store.schedds import ScheddHistory
from worker.store.workers import publish

LONG = 5000
"""Seconds ago. What is recent stays so for 1000 s, however slow the machine is."""


@pytest.fixture
def desk(desk):
    made_up.list_schedds(desk.services)
    workers_have(desk)
    return desk


def workers_have(desk, **schedds):
    settings = desk.services.settings
    patient = replace(settings.monitoring, silence_s=2000)
    publish(
        desk.services.redis,
        replace(settings, monitoring=patient, schedds=replace(settings.schedds, **schedds)),
    )


def worker(desk, name="a:1", *, processes=(0, 0), **ago):
    ago = {"started": 3 * LONG, "main": 0, "queue": 0, "housekeeper": 0, "step": 2 * LONG, **ago}
    ago |= {f"process {pid}": seconds for pid, seconds in enumerate(processes)}
    desk.services.redis.zadd(keys.HEARTBEATS, {f"{name}\n{part}": time.time() - s for part, s in ago.items()})


def judged(desk):
    return [(problem.level, problem.kind, problem.subject) for problem in health(desk.services).problems]


def new_task(desk, word, age_s=LONG):
    step = Step(command=Command.SUBMIT, turn=1, overdue=time.time() + 20)  # as Reconcile keeps it
    return task(desk.services, name_of(word), Status.NEW, step=step, created=time.time() - age_s)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"main": LONG, "queue": LONG, "processes": (LONG, LONG)}, Kind.WORKER, "main process is frozen"),
        ({"processes": (LONG, LONG)}, Kind.WORKER, "2 of its 2 step processes"),
        ({"queue": LONG}, Kind.WORKER, "does not read the queue"),
        ({"housekeeper": LONG}, Kind.HOUSEKEEPER, "no recurring actions"),
    ],
)
def test_a_part_that_has_stopped_is_named_and_users_are_told_unless_another_worker_works(
    desk, fault, kind, words
):
    worker(desk, **fault)
    assert judged(desk) == [(Level.NO_MOVE, kind, "a:1")]
    said = desk("list").err
    assert "Worker a:1" in said and words in said and "may be out of date" in said
    worker(desk, "b:2")
    assert judged(desk) == [(Level.FAULT, kind, "a:1")] and desk("list").err == ""
    assert "`kill -KILL 1` on a" in health(desk.services).problems[0].remedy


def test_one_frozen_step_process_stops_no_task(desk):
    worker(desk, processes=(0, LONG))
    assert judged(desk) == [(Level.FAULT, Kind.WORKER, "a:1")]
    heartbeats.beat_main(desk.services.redis, "a:1", time.time(), [0, 7])  # it was killed, and replaced
    assert judged(desk) == []


def test_a_worker_that_is_silent_altogether_is_named_until_another_starts_but_not_one_that_has_left(desk):
    worker(desk, "b:2")
    worker(desk, main=LONG, queue=LONG, housekeeper=LONG, processes=(LONG,))
    assert judged(desk) == [(Level.FAULT, Kind.WORKER, "a:1")]
    heartbeats.beat_housekeeper(desk.services.redis, "a:3")
    assert judged(desk) == []
    heartbeats.leave(desk.services.redis, "a:3")
    heartbeats.beat_process(desk.services.redis, "a:3", 4, time.time())  # it finishes a step
    heartbeats.beat_main(desk.services.redis, "b:2", time.time(), [])
    assert judged(desk) == [] and [one.name for one in health(desk.services).workers] == ["b:2"]


def test_a_worker_is_forgotten_after_an_hour_unless_a_part_of_it_lives(desk):
    worker(desk, "gone:1", main=LONG, queue=LONG, housekeeper=LONG, processes=(LONG,))
    worker(desk, "frozen:2", main=LONG, queue=LONG, processes=(LONG,))
    worker(desk, "well:3")
    heartbeats.beat_main(desk.services.redis, "well:3", time.time(), [0, 1])
    assert judged(desk) == [(Level.FAULT, Kind.WORKER, "frozen:2")]


def test_no_alarm_while_the_service_is_idle_or_its_tasks_wait_or_queue_behind_others(desk):
    worker(desk)
    assert judged(desk) == []
    long_ago, parked = time.time() - LONG, replace(made_up.PARKED, command=Command.SUBMIT)
    retry = replace(parked, parked=False, due=time.time() + 100, overdue=time.time() + 120)
    for word, step in (("tape", parked), ("retry", retry), ("kill", replace(parked, command=Command.KILL))):
        fields = {"step": step, "note": "It waits.", "created": long_ago, "killed_at": time.time()}
        task(desk.services, name_of(word), Status.QUEUED, **fields)
    made_up.queued(desk.services, name_of("slot"), "both are full")
    made_up.list_schedds(desk.services, StartSchedulerUniverse=False)
    new_task(desk, "fresh", age_s=0)
    assert judged(desk) == []

    name = new_task(desk, "in_a_burst")
    assert judged(desk) == [(Level.NO_MOVE, Kind.STEPS, "")] and name in desk("list").err
    worker(desk, step=0)
    assert judged(desk) == []


def test_no_alarm_for_what_a_worker_that_has_just_started_has_yet_to_do(desk):
    redis = desk.services.redis
    redis.zadd(keys.DUE, {new_task(desk, "old"): time.time() - LONG})
    redis.delete(keys.collector(None))
    heartbeats.beat_main(redis, "a:1", 0, [1, 2])
    assert judged(desk) == []
    worker(desk, step=0)
    assert judged(desk) == [(Level.NO_START, Kind.NO_SCHEDD, ""), (Level.WARNING, Kind.STEPS, "")]


def test_a_pool_with_no_usable_schedd_is_named_with_every_reason_by_the_workers_settings(desk):
    def said():
        worst = health(desk.services).problems[0]
        assert (worst.level, worst.kind) == (Level.NO_START, Kind.NO_SCHEDD)
        return f"{worst.text} {worst.remedy}"

    worker(desk)
    workers_have(desk, weights={ONE: 0, TWO: 1})
    assert judged(desk) == []
    desk.services.stats.set_drained(TWO, True)
    desk.services.stats.set_unreachable(TWO, "no answer", silent=True)
    assert f"{ONE} is weighted 0; {TWO} is drained and silent." in said()
    assert all(way in said() for way in ("schedds.weights", "schedds resume", "doctor"))
    assert judged(desk)[1:] == [(Level.WARNING, Kind.SCHEDD_UNREACHABLE, TWO)]
    assert "No schedd takes new DAGs" in desk("submit", desk.file("a")).err

    workers_have(desk)
    made_up.list_schedds(desk.services, MaxRunningSchedulerJobsPerOwner=0)
    assert "MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER" in said()
    listing = Listing(ads={ONE: {"Name": ONE}}, answered=time.time() - LONG, asked=time.time())
    desk.services.redis.set(keys.collector(None), dump(listing))
    assert "too old" in said() and judged(desk)[1:] == [(Level.WARNING, Kind.COLLECTOR, "")]


def test_damaged_statistics_of_a_schedd_are_named_and_keep_nobody_from_their_tasks(desk):
    worker(desk)
    desk.services.redis.hset(keys.stats(TWO), "failures", "many")
    assert judged(desk) == [(Level.FAULT, Kind.UNREADABLE, "schedds")]
    assert "NEW" in desk("status", desk.submit("a")).out


def test_each_drain_and_resume_that_changes_something_is_in_the_timeline_once(desk, monkeypatch):
    stats = desk.services.stats
    monkeypatch.setenv("SUDO_USER", "olga")
    for verb in ("resume", "drain", "drain"):
        desk("schedds", verb, ONE)
    for _ in range(2):
        stats.set_drained(ONE, False)
    for n in range(3):
        stats.failure(ONE, "no", f"task{n}")
    stats.set_drained(ONE, False, "Ann")
    assert stats.get(ONE).rest_until is None
    assert [event.text for event in ScheddHistory(desk.services.redis).timeline(ONE)] == [
        f"The operator olga, in a shell on {socket.gethostname()}, drained it.",
        "A program resumed it.",
        "Ann resumed it.",
    ]
