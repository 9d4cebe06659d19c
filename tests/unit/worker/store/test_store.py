"""Records, leases and statistics on a real Redis."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import RedisError

from actions.recurring.reconcile import Reconcile
from tests.support.service import ROOT
from tests.support.waiting import eventually
from worker.contracts.actions import Action, Done, End
from worker.contracts.registry import ACTIONS
from worker.contracts.storage import StoreFull
from worker.engine import steps
from worker.engine.lease import Lease
from worker.engine.runner import run_step
from worker.errors import Busy, Fail, LeaseLost, Refuse, Retry, Wait
from worker.model.base import Format, dump, load, replace
from worker.model.jobs import Plan
from worker.model.record import Record, Round, RoundState
from worker.model.request import Submitter, TaskRequest
from worker.model.states import Command, Status
from worker.model.waiting import FOR_JOBS, Waiting, waiting_for
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.store import keys
from worker.store.tasks import DagSlot, NoRoom, Write

REF = "0" * 64


@pytest.fixture
def services(redis_url, tmp_path):
    chosen = {"redis_url": redis_url, "home": str(tmp_path), "max_retry": 1, "retry_interval": [0]}
    return Services(convert(chosen | {"engine": {"lease_s": 1}}, Settings), in_worker=True)


def create(services, name="t", **fields):
    record = Record(name=name, user="u", created=time.time(), expires=time.time() + 100, **fields)
    record = steps.begin(record, Command.SUBMIT, services.settings, ("Probe", "Next"))
    return services.store.create(Write(record, request=TaskRequest(name=name, user=Submitter(name="u"))))


def run(services, behaviour):
    class Probe(Action):
        def run(self, context):
            return behaviour(context)

    services._plugins[ACTIONS.group, "Probe"] = Probe()
    return run_step(services, "Probe", "t", services.store.get("t").step.turn)


def raising(error):
    def behaviour(_context):
        raise error

    return behaviour


def at_once(function, times=8):
    with ThreadPoolExecutor(times) as threads:
        return list(threads.map(function, range(times)))


def test_concurrent_changes_are_all_kept(services):
    create(services)
    at_once(lambda _: [services.store.update("t", lambda r: replace(r, news=r.news + 1)) for _ in range(10)])
    assert services.store.get("t").news == 80
    assert create(services) is None


def test_a_move_outside_the_state_machine_is_not_written(services):
    create(services)
    with pytest.raises(ValueError, match="NEW to COMPLETED"):
        services.store.update("t", lambda record: replace(record, status=Status.COMPLETED))


def test_of_many_who_reach_for_a_task_one_gets_it_and_a_stale_holder_writes_nothing(services):
    create(services)

    def claim(_):
        try:
            return Lease.claim(services.store, services.settings.engine.lease_s, "t", "Probe", 1, [])
        except LeaseLost:
            return None

    (first,) = filter(None, at_once(claim))
    services.store.update("t", lambda r: replace(r, step=replace(r.step, lease_until=1)))
    second = claim(0)
    assert second.record.step.crashes == 1
    with pytest.raises(LeaseLost):
        first.update(lambda record: replace(record, note="stale"))
    assert services.store.get("t") == second.record


def test_a_lease_is_renewed_while_its_step_runs(services):
    create(services)

    def slow(context):
        first_expiry = context.record.step.lease_until
        while services.store.get("t").step.lease_until < first_expiry + 1:
            time.sleep(0.05)
        return Done("slow")

    assert run(services, slow).next_action
    assert services.store.get("t").step.actions == ("Next",)


def test_a_damaged_record_costs_no_other_step_its_lease(services):
    lease_s, leases = services.settings.engine.lease_s, []
    for name in ("damaged", "sound"):
        create(services, name)
        leases.append(Lease.claim(services.store, lease_s, name, "Probe", 1, []))
    services.redis.hset(keys.task("damaged"), mapping={"record": "{", "revision": 99})
    with leases[0].renewed(), leases[1].renewed():
        eventually(lambda: "damaged" in services.store.unreadable())
        renewed_until = services.store.get("sound").step.lease_until
        eventually(lambda: services.store.get("sound").step.lease_until > renewed_until + lease_s)


def test_seats_are_never_oversold(services):
    def sit(number):
        create(services, f"t{number}")
        with_slot = (Round(number=0, plan=REF, size=1, schedd="s"),)
        try:
            return services.store.update(
                f"t{number}", lambda r: Write(replace(r, rounds=with_slot), dag_slot=DagSlot("s", 3))
            )
        except NoRoom:
            return None

    assert len(list(filter(None, at_once(sit)))) == 3


@pytest.mark.parametrize(
    "ending", [raising(Wait("nothing to do")), lambda _: End("done", status=Status.FAILED)]
)
def test_a_wake_up_during_a_step_is_not_lost(services, ending):
    create(services)

    def woken_meanwhile(context):
        services.store.update("t", lambda record: steps.wake(record, services.settings))
        return ending(context)

    run(services, woken_meanwhile)
    step = services.store.get("t").step
    assert (step.actions[0], step.parked, services.dispatcher.backlog()) == ("Probe", False, 1)
    run(services, ending)
    record = services.store.get("t")
    assert record.ended or (record.step.parked and record.step.attempt == 0)
    assert services.dispatcher.backlog() == 1


@pytest.mark.parametrize(
    ("error", "runs", "status"),
    [
        (Refuse("no"), 1, Status.SUBMITREFUSED),
        (Fail("no"), 1, Status.SUBMITFAILED),
        (Retry("no"), 2, Status.SUBMITFAILED),
        (KeyError("no"), 2, Status.SUBMITFAILED),
    ],
)
def test_each_kind_of_error_has_its_outcome(services, error, runs, status):
    create(services)
    for _ in range(runs):
        assert not services.store.get("t").ended
        run(services, raising(error))
    record = services.store.get("t")
    assert (record.status, record.ended) == (status, True) and "no" in record.failure


def test_a_task_does_not_end_while_a_commit_is_unresolved(services):
    committed = Round(
        number=0, plan=REF, size=1, schedd="s", token="k", cluster=1, state=RoundState.COMMITTED
    )
    create(services, rounds=(committed,))
    run(services, raising(Fail("no")))
    record = services.store.get("t")
    assert (record.ended, record.step.actions, record.kill) == (False, ("DagmanKiller",), Status.FAILED)
    assert services.store.watched("s") == ["t"]


def test_statistics_are_atomic_and_one_task_probes(services):
    stats = services.stats
    at_once(lambda number: [stats.success("s", number, 0.5) for _ in range(10)])
    at_once(lambda _: stats.failure("s", "no", "one task"), 7)
    assert stats.get("s").rest_until is None
    stats.failure("s", "no", "another")
    counted = stats.get("s")
    assert (counted.successes, counted.failures, counted.total_s, counted.last_error) == (80, 8, 40, "no")
    assert counted.recent == "+" * 42 + "-" * 8
    assert not stats.claim_probe("s")
    services.redis.hset("tw:stats:s", "rest_until", 1)
    assert sum(at_once(lambda _: stats.claim_probe("s"))) == 1


def test_a_task_stored_in_format_1_opens_whole(services):
    """The file is a resubmitted task as a worker left it. It must never be regenerated."""
    stored = json.loads((ROOT / "tests/data/stored_format_1.json").read_text())
    services.redis.hset("tw:task:t", mapping=stored["hash"])
    record, nodes = services.store.snapshot("t")
    opened = {
        "record": record,
        "request": services.store.request("t"),
        "nodes:0": nodes[0],
        "nodes:1": nodes[1],
    }

    for field, value in opened.items():
        assert json.loads(dump(value))["body"] == json.loads(stored["hash"][field])["body"]
    assert load(stored["plan"].encode(), Plan).jobs[0].first_event == 1
    assert [(node.asked.memory_mb, node.asked.runtime_min) for node in (nodes[0]["1"], nodes[1]["1"])] == [
        (200, 1250),
        (300, 1250),
    ]


def test_a_newer_format_is_refused():
    with pytest.raises(Fail, match="format 99 by a newer release"):
        load(b'{"format": 99, "body": {}}', Record)


STARTED = Round(number=0, plan=REF, size=1, schedd="s", token="k", cluster=1, state=RoundState.STARTED)


def wake(services):
    services.store.update("t", lambda record: steps.wake(record, services.settings))


def crash(services):
    """Leave the step as a process does that dies with it."""
    Lease.claim(services.store, -1, "t", "Probe", services.store.get("t").step.turn, [])


def test_troubles_with_good_runs_between_them_do_not_add_up(services):
    create(services)
    for _ in range(7):
        crash(services)
        with pytest.raises(RedisError):
            run(services, raising(RedisError()))
        wake(services)
        run(services, raising(Retry("away")))
        run(services, raising(Wait("too early")))
        wake(services)
    assert run(services, lambda _: Done("at last")).next_action


def test_errors_of_schedds_use_up_no_attempt_of_another_kind(services):
    create(services, rounds=(Round(number=0, plan=REF, size=1, schedd="s"),))
    for error in (Retry("busy", schedd="s"), Retry("busy", schedd="s"), Retry("the store")):
        assert run(services, raising(error)).retry_in == 0
    run(services, raising(Retry("the store")))
    assert "failed 2 time(s)" in services.store.get("t").failure


def test_a_step_waits_for_room_in_the_artifact_store_as_long_as_its_task_lives(services):
    create(services)
    for _ in range(5):
        run(services, raising(StoreFull("The store is full.")))
        assert services.store.get("t").note == "Probe waits for room. The store is full."
        wake(services)
    services.store.update("t", lambda record: replace(record, expires=1))
    for _ in range(2):
        run(services, raising(StoreFull("The store is full.")))
    assert services.store.get("t").status is Status.SUBMITFAILED


@pytest.mark.parametrize("fault", [KeyError("a bug"), Fail("damaged"), "crashes"])
def test_a_fault_of_ours_removes_no_job(services, fault):
    settings = services.settings
    services.settings = replace(settings, chains=replace(settings.chains, resubmit=("Probe",)))
    create(services, rounds=(STARTED,), status=Status.SUBMITTED)
    for _ in range(5 if fault == "crashes" else 0):
        crash(services)
    while not services.store.get("t").step.parked:
        run(services, raising(fault))
    [record] = services.store.held_up()
    assert (record.kill, record.step.actions[0], record.step.overdue > time.time()) == (None, "Probe", True)
    assert [kind for kind, _ in waiting_for(record)] == [Waiting.FAULT]
    wake(services)
    run(services, raising(Wait("In any words.", code=FOR_JOBS)))
    assert services.store.held_up() == []


def test_a_task_whose_action_is_no_longer_installed_fails_with_its_name(services):
    create(services)
    services.store.update("t", lambda record: replace(record, step=replace(record.step, overdue=1)))
    Reconcile().run(services, "")
    record = services.store.get("t")
    assert record.status is Status.SUBMITFAILED and "Probe, which is no longer installed" in record.failure


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored[:40],
        lambda _: b"",
        lambda stored: stored.replace(b'"format":', b'"format":9'),
        lambda stored: stored.replace(b'"user"', b'"of_a_later_release":1,"user"'),
    ],
)
def test_an_unreadable_record_is_named_left_as_it_is_and_hides_no_other(services, damage):
    create(services, "bad"), create(services, "good")
    whole = services.redis.hget("tw:task:bad", "record")
    services.redis.hset("tw:task:bad", "record", damage(whole))
    assert [record.name for record in services.store.get_many(["bad", "good"])] == ["good"]
    with pytest.raises(Fail, match="The record of task bad cannot be read"):
        services.commands.kill("bad")
    assert list(services.store.unreadable()) == ["bad"]
    assert services.redis.hget("tw:task:bad", "record") == damage(whole)
    services.redis.hset("tw:task:bad", "record", whole)
    assert services.store.unreadable() == {}


def test_statistics_of_a_newer_release_are_refused_and_keep_their_version(services):
    services.redis.hset("tw:stats:s", "format", 2)
    with pytest.raises(Fail, match="format 2 by a newer release"):
        services.stats.success("s", 1, 1)
    assert services.redis.hget("tw:stats:s", "format") == b"2"


def test_migrations_run_in_order_from_the_stored_version(monkeypatch):
    migrations = {1: lambda body: {"jobs": body["list"]}, 3: lambda body: body | {"stage": "tail"}}
    monkeypatch.setattr(Plan, "_format", Format(4, migrations))
    assert load(b'{"format": 1, "body": {"list": []}}', Plan) == Plan(jobs=[], stage="tail")
    assert load(b'{"format": 4, "body": {"jobs": []}}', Plan) == Plan(jobs=[])


def test_a_run_that_found_its_schedd_busy_wipes_out_no_crash(services):
    create(services)
    crash(services)
    run(services, raising(Busy("slow to answer", seconds=5)))
    assert services.store.get("t").step.crashes == 1
