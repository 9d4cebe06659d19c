"""What `repair` and `purge --unreadable` do in Redis. Each function can be repeated after a crash."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from redis import Redis, ResponseError

from worker.contracts.storage import RedisCommand, UnknownTask, Unreadable, Write
from worker.errors import Fail, Refuse
from worker.model.base import format_of, load
from worker.model.jobs import Node, Nodes
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.store import keys
from worker.store.tasks import TaskStore

_DAMAGE = (ValueError, RecursionError, TypeError, KeyError, Fail, zlib.error, ResponseError)

# KEYS: a task, and a copy. ARGV: the copy as it was read, then fields with their values.
_PUT_BACK = """
if redis.call('GET', KEYS[2]) ~= ARGV[1] then return end
if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then redis.call('DEL', KEYS[1]) end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
"""


def put_back_copies(client: Any, store: TaskStore, name: str) -> None:
    """Replace a damaged record or request with its copy, if there is one that can be read."""
    _refuse_newer(client, name)
    put_back, (of_record, of_request) = client.register_script(_PUT_BACK), keys.copies(name)
    with suppress(*_DAMAGE):
        copy = client.get(of_record)
        if not can_read(store.require, name):
            put_back(
                [keys.task(name), of_record], [copy, "record", copy, "revision", load(copy, Record).revision]
            )
    with suppress(*_DAMAGE):
        copy = client.get(of_request)
        if not can_read(store.request, name):
            load(request := zlib.decompress(copy), TaskRequest)
            put_back([keys.task(name), of_request], [copy, "request", request])


def can_read(read: Callable[[str], object], name: str) -> bool:
    with suppress(Unreadable, UnknownTask):
        read(name)
        return True
    return False


def _refuse_newer(client: Any, name: str) -> None:
    with suppress(*_DAMAGE):
        if msgspec.json.decode(client.hget(keys.task(name), "record"))["format"] > format_of(Record).version:
            raise Refuse(f"A newer release has stored {name}. Upgrade this one instead.")


def readable_jobs(client: Any, name: str, number: int) -> Nodes:
    """Return those of a round's jobs that can still be read."""
    jobs = {}
    with suppress(ResponseError):
        for job_id, data in client.hgetall(keys.jobs(name, number)).items():
            with suppress(*_DAMAGE):
                jobs[job_id.decode()] = load(data, Node)
    return jobs


def replace_record(
    redis: Redis, store: TaskStore, name: str, fresh: Callable[[float | None], Record]
) -> Record:
    """Store what `fresh` makes of the task's time of creation, in place of a damaged record."""
    client: Any = redis
    revision = client.hget(keys.task(name), "revision") or b"0"
    if not revision.isdigit():
        client.hset(keys.task(name), "revision", revision := b"0")
    record = fresh(client.zscore(keys.ALL, name))
    _unlist(client, name, keep=keys.ALL)  # a repair that is cut short needs the time of creation again
    replaced = store.create(Write(record), over_revision=int(revision))
    if replaced is None:
        raise Refuse(f"{name} has changed meanwhile. Try again.")
    return replaced


def delete_unreadable(client: Any, name: str, also: Sequence[RedisCommand]) -> None:
    """Delete a task that cannot be repaired."""
    _unlist(client, name)
    client.zrem(keys.OUTBOX, name)
    start = keys.jobs(name, 0).removesuffix("0")
    rounds = [key for key in client.scan_iter(match=f"{start}*", count=1000) if key[len(start) :].isdigit()]
    together = client.pipeline().delete(*rounds, keys.log(name), *keys.copies(name), keys.task(name))
    for command in also:
        together.execute_command(*command)
    together.execute()
    client.srem(keys.UNREADABLE, name)


def _unlist(client: Any, name: str, keep: str | None = None) -> None:
    """Which indexes list a task cannot be told from a damaged record, so all of them are searched."""
    for index in keys.INDEXES:
        for key in client.scan_iter(match=index("*"), count=1000) if "<" in index.key else [index.key]:
            members = [member for member, _ in client.zscan_iter(key, match=f"{name}*")]
            own = [member for member in members if member.decode().partition("/")[0] == name]
            if own and key != keep:
                client.zrem(key, *own)
