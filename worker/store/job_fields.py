"""Writes a round's jobs: one hash for the round, with a field for each job."""

from collections.abc import Iterator
from itertools import chain

from worker.contracts.storage import RedisCommand, Write
from worker.model.base import dump
from worker.model.jobs import Nodes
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
    fields: list[RedisCommand] = [(job_id, dump(node)) for job_id, node in nodes.items()]
    for start in range(0, len(fields), _PER_COMMAND):
        yield ("HSET", key, *chain.from_iterable(fields[start : start + _PER_COMMAND]))
