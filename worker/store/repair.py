"""Replaces a damaged record. The indexes that listed it cannot be worked out from it, so all are searched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from redis import Redis

from worker.contracts.store import RedisCommand, Write
from worker.errors import Refuse
from worker.model.formats import format_of
from worker.model.record import Record
from worker.store import keys
from worker.store.tasks import TaskStore


def replace_record(
    redis: Redis, store: TaskStore, name: str, fresh: Callable[[float | None], Record]
) -> Record:
    """`fresh` makes the new record from the task's time of creation. This can be repeated after a crash."""
    client: Any = redis
    stored, revision = client.hmget(keys.task(name), "record", "revision")
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        if msgspec.json.decode(stored)["format"] > format_of(Record).version:
            raise Refuse(f"A newer release has stored {name}. Upgrade this one instead.")
    record = fresh(client.zscore(keys.ALL, name))
    _unlist(client, name)
    replaced = store.create(Write(record), over_revision=int(revision or 0))
    if replaced is None:
        raise Refuse(f"{name} has changed meanwhile. Try again.")
    return replaced


def delete_unreadable(client: Any, name: str, also: Sequence[RedisCommand]) -> None:
    """For a task that is beyond repair. This too can be repeated after a crash."""
    _unlist(client, name)
    for index in (keys.ALL, keys.OUTBOX, *client.scan_iter(match=keys.of_user("*"), count=1000)):
        client.zrem(index, name)
    start = keys.jobs(name, 0).removesuffix("0")
    rounds = [key for key in client.scan_iter(match=f"{start}*", count=1000) if key[len(start) :].isdigit()]
    together = client.pipeline().delete(*rounds, keys.log(name), keys.task(name))
    for command in also:
        together.execute_command(*command)
    together.execute()
    client.srem(keys.UNREADABLE, name)


def _unlist(client: Any, name: str) -> None:
    for index in _indexes(client):
        members = [member for member, _ in client.zscan_iter(index, match=f"{name}*")]
        if own := [member for member in members if member[len(name) : len(name) + 1] in (b"", b"/", b" ")]:
            client.zrem(index, *own)


def _indexes(client: Any) -> Iterator[str | bytes]:
    yield from (keys.DUE, keys.ENDED, keys.WAITING, keys.HELD_UP)
    yield from (keys.TO_COLLECT, keys.TO_DELIVER)
    for family in (keys.in_status, keys.queue, keys.seats, keys.watched, keys.quiet, keys.recovers):
        yield from client.scan_iter(match=family("*"), count=1000)
