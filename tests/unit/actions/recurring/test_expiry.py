"""When a task is deleted, and what its user is told before and after."""

import json
import time
from unittest.mock import patch

import pytest

from actions.recurring.cleanup import Expire
from tests.support.service import run_cli
from tests.support.stored_tasks import STEP, add, service
from worker.errors import Refuse, Retry
from worker.model.base import DAY, replace
from worker.model.states import Status
from worker.store import keys
from worker.store.chains import outputs_expire
from worker.store.workers import publish

FIRST, SECOND, THIRD = CHAIN = ("1:first", "1:second", "1:third")


def in_days(days):
    return pytest.approx(time.time() + days * DAY, abs=600)


def add_chain(services, ages, **last):
    add(services, FIRST, ages[0], recovered_as=SECOND, status=Status.FAILED)
    add(services, SECOND, ages[1], recovers=FIRST, recovered_as=THIRD, status=Status.FAILED)
    add(services, THIRD, ages[2], recovers=SECOND, **last)


def left(services):
    Expire().run(services, "")
    assert set(services.artifacts.tasks()) == set(services.store.names())
    return set(services.store.names())


def test_status_gives_the_date_by_the_workers_settings(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url)
    add(services, "1:ended", 3)
    add(services, "1:running", 3, step=STEP, status=Status.SUBMITTED)
    publish(services.redis, service(tmp_path, redis_url, engine={"keep_days": 10})[0].settings)
    date = json.loads(run_cli("status", "1:ended", "--json", env=env).stdout)["outputs_expire"]
    assert date == in_days(7)
    shown = time.strftime("Expires:  %Y-%m-%d %H:%M", time.localtime(date))
    assert shown in run_cli("status", "1:ended", env=env).stdout
    assert "Expires" not in run_cli("status", "1:running", env=env).stdout


@pytest.mark.parametrize("ages", [(50, 45, 30), (50, 30, 45), (30, 50, 45)])
def test_a_task_and_its_recoveries_stay_until_the_latest_date(tmp_path, redis_url, ages):
    services, _ = service(tmp_path, redis_url)
    add_chain(services, ages)
    add(services, "1:alone", 41)
    assert left(services) == set(CHAIN)
    assert [outputs_expire(services, services.store.require(name)) for name in CHAIN] == [in_days(10)] * 3
    assert left(service(tmp_path, redis_url, engine={"keep_days": 29})[0]) == set()


@pytest.mark.parametrize("damaged", [None, *CHAIN])
def test_they_stay_while_one_runs_or_cannot_be_read(tmp_path, redis_url, damaged):
    services, _ = service(tmp_path, redis_url)
    add_chain(services, (50, 50, 50), **({} if damaged else {"step": STEP, "status": Status.SUBMITTED}))
    if damaged:
        services.redis.hset(keys.task(damaged), "record", "{")
    add(services, "1:alone", 41)
    assert left(services) == set(CHAIN)
    assert {outputs_expire(services, record) for record in services.store.get_many(CHAIN)} == {None}


def test_a_recovery_that_never_came_to_be_or_was_replaced_keeps_nothing(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    add(services, "1:old", 41, recovered_as="1:never")
    add(services, FIRST, recovered_as="1:refused")
    add(services, "1:refused", 41, recovers=FIRST, status=Status.SUBMITREFUSED)
    services.store.update(FIRST, lambda record: replace(record, recovered_as=SECOND))
    assert left(services) == {FIRST}


def test_purge_takes_a_task_only_with_its_recoveries(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url)
    add_chain(services, (20, 10, 1))
    refusal = run_cli("purge", THIRD, "--yes", env=env, check=2).stderr
    assert f"{THIRD} goes only together with {FIRST}, {SECOND}" in refusal
    run_cli("purge", "--older-than", 5, "--yes", env=env)
    assert left(services) == set(CHAIN)
    assert json.loads(run_cli("purge", *CHAIN, "--yes", "--json", env=env).stdout)["tasks"] == list(CHAIN)
    assert left(services) == set()


@pytest.mark.parametrize("status", [Status.COMPLETED, Status.SUBMITREFUSED])
def test_a_recovery_of_format_2_is_not_purged_without_its_task(tmp_path, redis_url, status):
    services, env = service(tmp_path, redis_url)
    recovery = "2:first_recover"
    add(services, FIRST, recovered_as=recovery, status=Status.FAILED)
    add(services, recovery, status=status)
    assert f"only together with {FIRST}" in run_cli("purge", recovery, "--yes", env=env, check=2).stderr
    assert left(services) == {FIRST, recovery}


def test_whoever_asks_for_a_deleted_task_hears_when_and_why(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url)
    expired, purged = "260101_120000:alice_crab_old", "260102_120000:alice_crab_big"
    add(services, expired, 41)
    add(services, purged)
    before = time.time()
    run_cli("purge", purged, "--yes", env=env)
    assert left(services) == set()
    assert before - 1 <= services.store.deletions.of(expired).time <= time.time() + 1
    when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(services.store.deletions.of(expired).time))
    for command, typed in (("status", expired), ("getoutput", "old"), ("kill", "projects/crab_old")):
        said = run_cli(command, typed, env=env | {"LOGNAME": "alice"}, check=2).stderr
        assert f"{expired} was deleted on {when}: it had expired, 40 days after its last change." in said
    with pytest.raises(Refuse, match=f"{purged} was deleted on .*: an operator purged it"):
        services.store.snapshot(purged)
    for typed in ("other", "*"):
        assert "deleted" not in run_cli("status", typed, env=env, check=2).stderr
    assert services.redis.ttl(keys.deleted(purged)) == pytest.approx(90 * DAY, abs=600)


def test_files_that_cannot_be_deleted_hold_up_no_others(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    for name in ("1:a", "1:b"):
        add(services, name, 41)
    delete = services.artifacts.delete

    def refusing(name):
        if name == "1:a":
            raise PermissionError(name)
        delete(name)

    with patch.object(services.artifacts, "delete", refusing):
        for _ in range(2):
            with pytest.raises(Retry, match="1:a"):
                Expire().run(services, "")
    assert services.artifacts.tasks() == ["1:a"] and services.redis.exists(keys.ARTIFACT_SPACE)
    assert left(services) == set()


def test_files_are_no_orphans_while_their_task_has_a_record(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    add(services, "1:unlisted")
    services.redis.zrem(keys.ALL, "1:unlisted")
    services.artifacts.of("1:orphan").put(b"")
    with patch.object(services.artifacts, "last_write", lambda _: 0):
        Expire().run(services, "")
    assert services.artifacts.tasks() == ["1:unlisted"]
