"""What is kept of a deleted task: a note for its user, and the DAGs that are yet to be removed."""

import re
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from redis import Redis

from worker import clock
from worker.contracts.storage import RedisCommand
from worker.model.base import DAY
from worker.store import keys

KEPT_S = 90 * DAY


class Deletion(NamedTuple):
    time: float
    task: str
    why: str

    def __str__(self) -> str:
        when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(self.time))
        return f"{self.task} was deleted on {when}: {self.why}. What its jobs wrote to a storage site stays."


class UnwantedDags(NamedTuple):
    task: str
    tokens: tuple[str, ...]
    """Empty if the record could not be read. Then all the task's DAGs are meant."""

    @property
    def member(self) -> str:
        return " ".join((self.task, *self.tokens))


def deletion_commands(
    name: str, why: str, schedds: Iterable[str], tokens: Collection[str]
) -> list[RedisCommand]:
    """Return the writes that go with the deletion of a record."""
    commands: list[RedisCommand] = [
        ("SET", keys.deleted(name), f"{clock.now():.0f} {why}", "EX", KEPT_S),
        ("ZADD", keys.DISCARDED, 0, name),
    ]
    member = UnwantedDags(name, tuple(tokens)).member
    for key in map(keys.unwanted, schedds):
        commands += [("SADD", key, member), ("EXPIRE", key, KEPT_S)]
    return commands


class Deletions:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def of(self, name: str) -> Deletion | None:
        """Call this only for a name that has no record, since a front end can use a name again."""
        stored = self._redis.get(keys.deleted(name))
        when, _, why = (stored or b"").decode(errors="replace").partition(" ")
        return Deletion(float(when), name, why) if when.isdecimal() else None

    def latest(self, part: str, user: str | None = None) -> Deletion | None:
        """Return the last deletion of a task with `part` in its name."""
        if not re.fullmatch(r"[\w:-]+", part):
            return None
        found = self._redis.scan_iter(match=keys.deleted(f"*{part}*"), count=10_000)
        names = [key.decode().removeprefix(keys.deleted("")) for key in found]
        # A name begins with the time of submission, and only the newest few are worth reading.
        newest = sorted(name for name in names if user is None or f":{user}_" in name)[-10:]
        return max(filter(None, map(self.of, newest)), default=None)

    def unwanted(self, schedd: str, limit: int) -> list[UnwantedDags]:
        members = (
            member.decode().split() for member in self._redis.srandmember(keys.unwanted(schedd), limit)
        )
        return [UnwantedDags(name, tuple(tokens)) for name, *tokens in members]

    def forget(self, schedd: str, gone: Collection[UnwantedDags]) -> None:
        if gone:
            self._redis.srem(keys.unwanted(schedd), *(dags.member for dags in gone))
