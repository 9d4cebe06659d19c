"""A round's jobs are one hash, with a field for each job. Writes them, and reads a few of many rounds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from worker.contracts.storage import RedisCommand, Write
from worker.errors import Fail
from worker.model.base import dump, load
from worker.model.jobs import Node, Nodes
from worker.model.record import Record
from worker.store import keys

_PER_COMMAND = 1000
"""Lua can unpack only so many arguments."""


def in_one_value(number: int) -> str:
    """Return the field of the task's hash in which format 1 stored all of a round's jobs."""
    return f"nodes:{number}"


def job_commands(old: Record | None, write: Write) -> Iterator[RedisCommand]:
    name = write.record.name
    dropped = range(len(write.record.rounds), len(old.rounds) if old else 0)
    for number in (*dropped, *write.nodes):
        yield "DEL", keys.jobs(name, number)
        yield "HDEL", keys.task(name), in_one_value(number)
    for number, nodes in (*write.nodes.items(), *write.jobs.items()):
        yield from _set(keys.jobs(name, number), nodes)


def _set(key: str, nodes: Nodes) -> Iterator[RedisCommand]:
    # The jobs of a new round are mostly one object.
    dumped = {key: dump(node) for key, node in {id(node): node for node in nodes.values()}.items()}
    fields: list[RedisCommand] = [(job_id, dumped[id(node)]) for job_id, node in nodes.items()]
    for start in range(0, len(fields), _PER_COMMAND):
        yield ("HSET", key, *chain.from_iterable(fields[start : start + _PER_COMMAND]))


def these_jobs(redis: Any, wanted: Sequence[tuple[str, int, Sequence[str]]]) -> list[Nodes]:
    """For each task, round and ids, return those jobs; none if they are damaged or in format 1."""
    pipeline = redis.pipeline(transaction=False)
    for name, number, ids in wanted:
        pipeline.hmget(keys.jobs(name, number), ids or [""])
    replies = zip(wanted, pipeline.execute(raise_on_error=False), strict=True)
    return [_loaded(zip(ids, r, strict=False)) if isinstance(r, list) else {} for (*_, ids), r in replies]


def any_jobs(redis: Any, wanted: Sequence[tuple[str, int, int]]) -> list[Nodes]:
    """Likewise for about so many jobs. Redis picks them by the hash of their ids, so alike each time."""
    pipeline = redis.pipeline(transaction=False)
    for name, number, count in wanted:
        pipeline.hscan(keys.jobs(name, number), count=count + 1)
    return [
        _loaded((i.decode(), data) for i, data in reply[1].items()) if isinstance(reply, tuple) else {}
        for reply in pipeline.execute(raise_on_error=False)
    ]


def _loaded(fields: Iterable[tuple[str, bytes | None]]) -> Nodes:
    with suppress(ValueError, RecursionError, Fail):
        return {job_id: load(data, Node) for job_id, data in fields if data}
    return {}
