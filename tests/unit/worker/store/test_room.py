"""A full Redis and a full artifact store: both real, and with no pool."""

import errno
import io
import json
import os
import random
import sys
import time
from contextlib import nullcontext

import pytest
from redis import Redis, RedisError

from actions.recurring.cleanup import Expire
from tests.support.metrics import scrape
from tests.support.service import run_cli, write_task
from tests.support.small_disk import small_disk
from tests.support.stored_tasks import MB, STEP, add, request, service
from worker.contracts.storage import StoreFull, Write
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.jobs import Node, Resources
from worker.model.record import Round, RoundState
from worker.model.request import ResubmitRequest
from worker.model.states import Status
from worker.monitoring.redis_checks import check_redis
from worker.services import Services
from worker.stack.children import Child, free_port
from worker.store import keys
from worker.store.artifacts import open_store
from worker.store.connection import trouble
from worker.store.space import FreeSpace


def finding(services, check):
    return next(one for one in check_redis(services) if one.check == check)


def leave_free(redis, share):
    # Redis frees the buffers of a client that has written much at a moment of its own choosing.
    redis.connection_pool.disconnect()
    redis.client_kill_filter(_type="normal", skipme=True)
    memory = redis.info("memory")
    redis.config_set(
        "maxmemory", int((memory["used_memory"] - memory["mem_not_counted_for_evict"]) / (1 - share))
    )


def test_a_nearly_full_redis_refuses_new_work_and_nothing_else(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url)
    add(services, "1:running", log_mb=10, status=Status.SUBMITTED, step=STEP)
    add(services, "1:failed", status=Status.FAILED)
    add(services, "1:never", status=Status.SUBMITFAILED)
    leave_free(services.redis, 0.15)
    assert finding(services, "room").verdict == "warning"
    services.commands.submit(request("1:fits"))

    leave_free(services.redis, 0.05)
    refusal = run_cli("submit", write_task(tmp_path / "task"), env=env, check=2).stderr
    assert "Redis is full, so it takes no new work" in refusal
    for ask in (
        lambda: services.commands.submit(request("1:new")),
        lambda: services.commands.resubmit("1:failed", ResubmitRequest()),
        lambda: services.commands.restart("1:never"),
    ):
        with pytest.raises(Refuse, match="Redis is full"):
            ask()
    assert len(services.store.names()) == 4 and len(services.artifacts.tasks()) == 3
    assert services.commands.refuse("1:told", "alice", "crabserver", "Full.").status is Status.SUBMITREFUSED
    assert finding(services, "room").verdict == "failed"

    assert services.commands.kill("1:running").kill is Status.KILLED
    values = scrape(services.settings)
    assert (values["redis_up",], values["storage_full", "redis"], values["queued_messages",]) == (1, 1, 2)


def test_a_redis_that_can_lose_tasks_is_alerted_and_one_that_evicts_them_gets_none(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    assert scrape(services.settings)["redis_durable",] == 1
    services.redis.config_set("maxmemory-policy", "allkeys-lru")
    assert scrape(services.settings)["redis_durable",] == 0
    services.commands.submit(request("1:no_limit"))
    services.redis.config_set("maxmemory", "1gb")
    with pytest.raises(Refuse, match="maxmemory-policy is allkeys-lru"):
        services.commands.submit(request("1:new"))
    services.redis.config_set("maxmemory-policy", "noeviction")
    services.commands.submit(request("1:new"))


def test_if_allowed_redis_is_emptied_oldest_first_and_only_of_what_may_go(tmp_path, redis_url):
    front_end = {"url": "https://rest.test/crabserver/prod"}
    services, _ = service(tmp_path, redis_url, crabserver=front_end, storage={"min_keep_days": 7})
    abandoned = Round(number=0, plan="0" * 64, size=1, state=RoundState.ABANDONED, schedd="one", token="t")
    add(services, "1:running", 35, step=STEP, status=Status.SUBMITTED)
    add(services, "1:unreported", 34, origin="crabserver")
    add(services, "1:abandoned", 33, rounds=(abandoned,))
    for days in (6, 8, 20, 30):
        add(services, f"1:d{days}", days, log_mb=4)
    kept = {"1:running", "1:unreported", "1:abandoned"}

    def left(services=services):
        Expire().run(services, "")
        assert set(services.artifacts.tasks()) == set(services.store.names())
        return set(services.store.names()) - kept

    assert len(left()) == 4
    leave_free(services.redis, 0.1)
    assert left() == {"1:d6", "1:d8", "1:d20"}
    services.store.update("1:running", lambda record: replace(record, counts={"idle": 10**6}))
    assert left() == {"1:d6"}
    allowed = replace(services.settings, storage=replace(services.settings.storage, min_keep_days=0))
    assert left(Services(allowed)) == set()
    assert set(services.store.names()) == kept
    with pytest.raises(Refuse, match="the service's Redis was nearly full"):
        services.store.require("1:d6")


def test_full_away_and_a_wrong_password_are_told_apart(tmp_path, redis_url):
    def said(url):
        return run_cli("list", env=service(tmp_path, url)[1], check=1).stderr

    wrong = said(redis_url.replace("//:", "//:secret"))
    assert "refuses the password" in wrong and "secret" not in wrong
    assert "Redis is away" in said(f"redis://127.0.0.1:{free_port()}/0")
    plain = Redis.from_url(redis_url)
    for setting, words in (("maxmemory", "Redis is full"), ("min-replicas-to-write", "without a replica")):
        plain.config_set(setting, 1)
        with pytest.raises(RedisError) as caught:
            plain.set("key", 1)
        assert words in trouble(caught.value)
        plain.config_set(setting, 0)


@pytest.mark.slow
def test_a_worker_outlasts_a_redis_that_refuses_its_writes(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url, engine={"processes": 1})
    services.commands.submit(request("1:a"))
    services.commands.kill("1:a")
    services.redis.config_set("min-replicas-to-write", 1)
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "worker",
        "worker",
        "--without-mingle",
        "--without-gossip",
    ]
    worker = Child("The worker", command, tmp_path / "worker.log", env)
    try:
        for words in ("Redis takes no writes without a replica", "consumer: "):
            worker.wait_until(lambda words=words: words in worker.log.read_text())
        services.redis.config_set("min-replicas-to-write", 0)
        worker.wait_until(lambda: services.store.require("1:a").status is Status.KILLED)
    finally:
        worker.process.kill()
        worker.stop()


def test_purge_deletes_only_what_it_has_listed(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url)
    add(services, "1:running", 30, step=STEP, status=Status.SUBMITTED)
    add(services, "1:old", 10)
    add(services, "1:bobs", 9, user="bob")
    add(services, "1:fresh")

    def purge(*arguments):
        return json.loads(run_cli("purge", "--json", *arguments, env=env).stdout)["tasks"]

    assert purge() == ["1:old", "1:bobs"]
    assert "has not ended" in run_cli("purge", "1:old", "1:running", "--yes", env=env, check=2).stderr
    assert len(services.store.names()) == 4
    assert purge("--user", "alice", "--older-than", 0, "--yes") == ["1:old", "1:fresh"]
    assert set(services.store.names()) == set(services.artifacts.tasks()) == {"1:running", "1:bobs"}


def test_an_unreadable_task_is_purged_from_every_index(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url)

    def stored():
        kinds = {key: services.redis.type(key) for key in services.redis.scan_iter()}
        return {key: kind == b"zset" and services.redis.zrange(key, 0, -1) for key, kind in kinds.items()}

    def start(name):
        live = Round(
            number=0,
            plan="0" * 64,
            size=1,
            state=RoundState.STARTED,
            schedd="one",
            token="t",
            cluster=1,
            seen="s",
        )
        add(services, name, rounds=(live,), step=replace(STEP, overdue=1), status=Status.SUBMITTED)
        services.store.update(name, lambda record: Write(record, {0: {"1": Node(asked=Resources())}}))

    start("1:a:0")
    before = stored()
    start("1:a")
    services.redis.hset(keys.task("1:a"), "record", b'{"format": 2, "bo')
    assert "can be read" in run_cli("purge", "--unreadable", "1:a:0", "--yes", env=env, check=2).stderr
    run_cli("purge", "--unreadable", "1:a", "--yes", env=env)
    remains = {key.encode() for key in (keys.ARTIFACT_SPACE, keys.deleted("1:a"), keys.unwanted("one"))}
    assert stored().keys() - remains == before.keys()
    assert before.items() <= stored().items() and services.artifacts.tasks() == ["1:a:0"]


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 40) as path:
        yield path


def files_in(folder):
    return sorted(path.name[:9] for path in folder.rglob("*") if path.is_file())


class Pipe(io.RawIOBase):
    """Of unknown length. With a `fate`, that happens after the first block."""

    def __init__(self, fate=None):
        self.fate, self.blocks = fate, 0

    def read(self, size):
        self.blocks += 1
        return self.fate() if self.fate and self.blocks > 1 else bytes(size)


def test_a_write_that_fails_or_crashes_leaves_no_partial_file(disk, tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url, artifacts_url=str(disk))
    with pytest.raises(StoreFull, match=r"no room for a file of 60\.0 MB"):
        services.artifacts.of("1:a").put(bytes(60 * MB))
    with pytest.raises(OSError, match="No space"):
        services.artifacts.write("1:a", "0" * 64, Pipe())
    assert list(disk.iterdir()) == []

    add(services, "1:a")
    if not (child := os.fork()):
        try:
            services.artifacts.write("1:a", "0" * 64, Pipe(lambda: os._exit(0)))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    (disk / "1:a/.released").touch()
    Expire().run(services, "")
    assert files_in(disk) == [".partial-", ".released", "e3b0c4429"]  # they could still be growing
    for path in disk.rglob("*"):
        os.utime(path, (time.time() - 700,) * 2)
    services.redis.delete(keys.ORPHANS_SOUGHT)
    Expire().run(services, "")
    assert files_in(disk) == ["e3b0c4429"]


def test_a_files_name_is_on_disk_before_the_write_returns(tmp_path, monkeypatch):
    synced, store = [], open_store(str(tmp_path))

    def fsync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        synced.append((path, os.listdir(path) if os.path.isdir(path) else None))

    monkeypatch.setattr(os, "fsync", fsync)
    ref = store.of("1:a").put(b"result")
    assert synced[1:] == [(str(tmp_path / "1:a"), [ref]), (str(tmp_path), ["1:a"])]


@pytest.mark.parametrize("fails", [False, True])
def test_files_written_together_get_their_names_only_once_all_are_on_disk(tmp_path, monkeypatch, fails):
    synced, folder = [], tmp_path / "1:a"

    def fsync(descriptor):
        synced.append((os.path.isdir(f"/proc/self/fd/{descriptor}"), len(os.listdir(folder))))
        if fails and synced[1:]:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with (
        pytest.raises(StoreFull) if fails else nullcontext(),
        open_store(str(tmp_path)).of("1:a").together() as artifacts,
    ):
        refs = [artifacts.put(content) for content in (b"a", b"b", b"c")]
    assert synced == ([(False, 0)] * 2 if fails else [(False, 0)] * 3 + [(True, 3)] * 2)
    assert {path.name for path in tmp_path.rglob("*")} == {"1:a", *refs * (not fails)}


def test_files_that_stay_are_not_called_deleted(tmp_path):
    store = open_store(str(tmp_path / "store"))
    store.delete("1:never")
    store.of("1:a").put(b"")
    (tmp_path / "store/1:moved").symlink_to("1:a")
    with pytest.raises(OSError, match="symbolic link"):
        store.delete("1:moved")


def test_another_remote_store_than_s3_never_shows_half_a_file(disk):
    store = open_store(f"local://{disk}")
    ref = store.of("1:a").put(b"small")
    with pytest.raises(StoreFull):
        store.of("1:a").put(bytes(60 * MB))
    assert files_in(disk) == [ref[:9]] and store.size("1:a") == 5
    for begun in (1, int(time.time())):
        (disk / f".partial-{begun}-abc").touch()
    store.remove_partial_files()
    assert files_in(disk) == [".partial-", ref[:9]] and store.tasks() == ["1:a"]


def test_a_full_store_refuses_new_tasks_says_so_and_is_emptied(disk, tmp_path, redis_url):
    services, env = service(tmp_path, redis_url, artifacts_url=str(disk))
    for days, size_mb in ((1, 14), (2, 14), (3, 9)):
        add(services, f"1:d{days}", days, file_mb=size_mb)
    refusal = run_cli("submit", write_task(tmp_path / "task"), env=env, check=2).stderr
    assert "artifact store is full, so it takes no new work" in refusal

    Expire().run(services, "")
    assert len(services.artifacts.tasks()) == len(services.store.names()) == 3
    with pytest.raises(Refuse, match="artifact store is full"):
        services.commands.submit(request("1:new"))
    values = scrape(services.settings)
    assert (values["storage_full", "artifacts"], values["storage_free_bytes", "artifacts"]) == (1, 3 * MB)
    room = finding(services, "room")
    assert room.verdict == "failed" and "The artifact store is full (3 MB free)" in room.detail

    services = Services(
        replace(services.settings, storage=replace(services.settings.storage, min_keep_days=0))
    )
    Expire().run(services, "")
    assert sorted(services.artifacts.tasks()) == sorted(services.store.names()) == ["1:d1", "1:d2"]
    services.commands.submit(request("1:new"))

    # One large result refuses nobody else's work. Room is made for it, unless it could never fit.
    for size_mb, left in ((60, ["1:d1", "1:d2"]), (20, ["1:d1"])):
        with pytest.raises(StoreFull):
            services.artifacts.of("1:new").put(bytes(size_mb * MB))
        Expire().run(services, "")
        assert sorted(services.artifacts.tasks()) == left
        FreeSpace(services.redis, services.settings).check()
    services.artifacts.of("1:new").put(bytes(20 * MB))


def test_by_default_no_task_is_deleted_for_room(disk, tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url, artifacts_url=str(disk))
    add(services, "1:old", 39, file_mb=1)
    (disk / "unrelated").write_bytes(bytes(37 * MB))
    services.redis.set("ballast", bytes(30 * MB))
    leave_free(services.redis, 0.05)
    with pytest.raises(StoreFull):
        services.artifacts.of("1:old").put(bytes(5 * MB))
    Expire().run(services, "")
    assert services.store.names() == ["1:old"] and services.artifacts.size("1:old") == MB
    values = scrape(services.settings)
    assert (values["storage_full", "artifacts"], values["storage_full", "redis"]) == (1, 1)

    services.redis.config_set("maxmemory", 0)
    with pytest.raises(Refuse, match="artifact store is full"):
        services.commands.submit(request("1:new"))
    (disk / "unrelated").unlink()
    Expire().run(services, "")
    services.commands.submit(request("1:new"))


def test_the_files_of_a_submission_that_found_no_room_are_deleted(disk, tmp_path, redis_url):
    services, env = service(tmp_path, redis_url, artifacts_url=str(disk))
    add(services, "1:a", file_mb=33)
    task = write_task(tmp_path / "task", JobType={"inputFiles": ["data"]})
    (task.parent / "data").write_bytes(random.Random(0).randbytes(8 * MB))
    assert "artifact store is full" in run_cli("submit", task, env=env, check=2).stderr
    [name] = services.redis.zrange(keys.DISCARDED, 0, -1)
    services.artifacts.of(name.decode()).put(b"a smaller file that it had stored first")
    services.redis.zadd(keys.DISCARDED, {name: 0, "1:a": 0})
    Expire().run(services, "")
    assert services.artifacts.tasks() == services.store.names() == ["1:a"]
