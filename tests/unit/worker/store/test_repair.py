"""Whatever is damaged, `repair` forgets nothing that decides which jobs run or what they have made."""

import pytest

from worker.api import Record, Status, replace
from worker.contracts.storage import Unreadable
from worker.monitoring.redis_checks import check_health
from worker.store import keys

DAMAGE = {
    "cut short": lambda redis, name: redis.hset(keys.task(name), "record", b'{"format": 2, "bo'),
    "no record": lambda redis, name: redis.hdel(keys.task(name), "record"),
    "revision": lambda redis, name: redis.hset(keys.task(name), "revision", "x"),
    "request": lambda redis, name: redis.hset(keys.task(name), "request", "["),
    "no request": lambda redis, name: redis.hdel(keys.task(name), "request"),
    "wrong type": lambda redis, name: redis.set(keys.task(name), "text"),
}


def lose_record_and_copy(desk, name):
    DAMAGE["cut short"](desk.services.redis, name)
    desk.services.redis.delete(keys.copy(name, "record"))


@pytest.fixture
def no_schedds(monkeypatch):
    monkeypatch.setattr("worker.cli.repair.ask_schedds", lambda *_: ([], set()))


def what_decides(desk, name):
    record, jobs = desk.store.snapshot(name)
    return replace(record, events=(), revision=0, updated=0, news=0), jobs, desk.store.request(name)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_repaired_task_is_as_it_was(desk, damage):
    old = desk.play(desk.submit("old", jobs=3), 0, 3, 3, killed_jobs="2")
    desk.store.update(old, lambda record: record.with_round(0, sandbox=desk.store.request(old).sandbox))
    new, killed = desk.client.recover(old), desk.submit("killed")
    desk("kill", killed)
    for name in (old, new, killed):
        before = what_decides(desk, name)
        damage(desk.services.redis, name)
        desk("repair", name, "--yes")
        assert what_decides(desk, name) == before
        assert "needs no repair" in desk("repair", name, "--yes", status=2).err
    assert (desk.store.get(new).recovers, desk.store.get(killed).kill) == (old, Status.KILLED)
    assert f"already recovered as {new}" in desk("resubmit", old, status=2).err


def test_without_the_copy_a_task_is_killed_and_keeps_its_relatives(desk, no_schedds):
    old = desk.play(desk.submit("old"), 3)
    new = desk.client.recover(old)
    for name in (old, new):
        lose_record_and_copy(desk, name)
        assert "rebuilt and killed" in desk("repair", name, "--yes").out
        assert desk.store.get(name).kill is Status.KILLED
    assert (desk.store.get(old).recovered_as, desk.store.get(new).recovers) == (new, old)

    desk.store.update(new, lambda record: replace(record, recovers=None))  # as an earlier release made it
    lose_record_and_copy(desk, old)
    desk("repair", old, "--yes")
    desk.store.update(old, lambda record: replace(record, status=Status.KILLED, step=None))
    assert f"already recovered as {new}" in desk("resubmit", old, status=2).err


@pytest.mark.parametrize("recovered", [False, True])
def test_only_the_damaged_jobs_are_read_from_the_schedd_again(desk, recovered):
    name = desk.play(desk.submit("a", jobs=3), 0, 3, 0)
    desk.store.update(name, lambda record: record.with_round(0, cluster=1, journal_at=(0, 99)))
    if recovered:
        desk.client.recover(name)
    before = desk.store.snapshot(name)[1][0]
    desk.services.redis.hset(keys.jobs(name, 0), "2", "{")
    desk("repair", name, "--yes")
    record, jobs = desk.store.snapshot(name)
    assert jobs[0] == {**before, "2": replace(jobs[0]["2"], state="unsubmitted", attempts=())}
    assert (record.status, record.rounds[0].live, record.rounds[0].journal_at) == ("SUBMITTED", True, (0, 0))
    assert bool(record.kill) == recovered


def test_a_key_of_the_wrong_type_is_an_unreadable_record(desk):
    bad, good = desk.submit("bad"), desk.submit("good")
    redis = desk.services.redis
    redis.set(keys.task(bad), "text")
    assert bad in next(one.detail for one in check_health(desk.services) if one.check == "records")
    redis.delete(keys.UNREADABLE)
    listed = desk("list")
    assert good in listed.out and "1 task(s) cannot be read" in listed.err
    assert "wrong type" in desk.store.unreadable()[bad]
    for read in (desk.store.get, desk.store.request, desk.store.snapshot, desk.services.commands.kill):
        with pytest.raises(Unreadable, match="wrong type"):
            read(bad)
    redis.delete(*keys.copies(bad))
    assert "purge --unreadable" in desk("repair", bad, "--yes", status=2).err
    desk("purge", "--unreadable", bad, "--yes")
    assert desk.store.names() == [good] and not redis.exists(keys.task(bad))


def test_a_log_or_copy_of_the_wrong_type_holds_up_no_write(desk):
    name = desk.submit("a")
    for key in (keys.log(name), *keys.copies(name)):
        desk.services.redis.delete(key)
        desk.services.redis.hset(key, "a", "hash")
    desk.store.append_log(name, ["line"])
    assert isinstance(desk.client.kill(name), Record) and desk.store.log(name) == "line\n"


def test_a_purged_task_leaves_no_copy_to_come_back_from(desk):
    name = desk.play(desk.submit("a"), 0)
    desk("purge", name, "--yes")
    desk("repair", name, "--yes", status=2)
    assert not desk.services.redis.keys("tw:copy:*")
