"""What the workers keep in Redis about themselves.

That is their limits for commands on any machine, the locks of recurring actions with the runs that hang or
crash, and the count and time of each action's steps. Their heartbeats are in `heartbeats`.
"""

import math
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from redis import Redis
from redis.exceptions import LockError
from redis.lock import Lock

from worker import clock
from worker.contracts.storage import RedisCommand
from worker.errors import Fail
from worker.model.base import dump, load
from worker.settings import Settings
from worker.settings.published import Table, adopted, published, undecided
from worker.store import keys


def worker_id(pid: int | None = None) -> str:
    return f"{socket.gethostname()}:{pid or os.getpid()}"


_latest: list[tuple[Settings, bytes, Settings]] = []


def publish(redis: Redis, settings: Settings) -> None:
    """The limits stay in Redis when the workers stop. If workers disagree, the last to write wins."""
    content = dump(published(settings))
    if redis.get(keys.LIMITS) != content:
        redis.set(keys.LIMITS, content)


def workers_settings(redis: Redis, own: Settings) -> Settings:
    """Return `own` with the workers' limits in it. If they have published none, the limits are unknown."""
    if content := cast(bytes | None, redis.get(keys.LIMITS)):
        with suppress(ValueError, Fail):  # damaged, or from a later release
            return _adopted(own, content)
    return undecided(own)


def _adopted(own: Settings, content: bytes) -> Settings:
    """Cache the last result for scripts that submit many tasks. lru_cache cannot hash Settings."""
    for known_own, known_content, settings in _latest:
        if known_own is own and known_content == content:
            return settings
    settings = adopted(own, load(content, Table))
    _latest[:] = [(own, content, settings)]
    return settings


def unlocked(redis: Any, action: str, subjects: Sequence[str]) -> list[str]:
    holders = redis.mget([keys.recurring(action, subject) for subject in subjects]) if subjects else []
    return [subject for subject, holder in zip(subjects, holders, strict=True) if holder is None]


def take(redis: Redis, action: str, subject: str, seconds: float) -> Lock | None:
    lock: Lock = redis.lock(keys.recurring(action, subject), seconds, blocking=False, thread_local=False)
    return lock if lock.acquire() else None


def hold(lock: Lock, seconds: float) -> None:
    with suppress(LockError):  # it ran out, and another worker may have it
        lock.extend(max(seconds, 0.001), replace_ttl=True)


def make_due(redis: Redis, action: str, subjects: Sequence[str]) -> None:
    """Drop the locks. That is safe only with a single worker, which never starts the same run twice."""
    if subjects:
        redis.delete(*(keys.recurring(action, subject) for subject in subjects))


def forget_all(redis: Redis) -> None:
    """Drop the heartbeats and locks of workers. Call it only if no worker can be alive."""
    locks = redis.scan_iter(match=keys.recurring("*", "*"), count=10_000)
    redis.delete(keys.HEARTBEATS, *locks)


def note_run(redis: Any, action: str, subject: str | None, failed_as: str | None, remember_s: float) -> None:
    """`failed_as` is keys.HUNG, keys.CRASHED or None. A subject of None is the listing of the subjects."""
    member, pipeline = action if subject is None else f"{action}\n{subject}", redis.pipeline()
    pipeline.zrem(keys.HUNG, member).zrem(keys.CRASHED, member)
    if failed_as:
        pipeline.zremrangebyscore(failed_as, 0, clock.now())
        pipeline.zadd(failed_as, {member: clock.now() + remember_s})
    pipeline.execute()


def failed_runs(redis: Any, failed_as: str) -> dict[str, list[str]]:
    """Return the subjects, by action, whose latest run has failed in this way."""
    found: dict[str, list[str]] = {}
    for member in redis.zrangebyscore(failed_as, clock.now(), "+inf"):
        action, _, subject = member.decode().partition("\n")
        found.setdefault(action, []).append(subject)
    return found


OUTCOMES = ("done", "wait", "retry", "refused", "failed")
BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, math.inf)

# A field is "<action> <outcome> <upper bound of a bucket, or sum>".
_SUM = "sum"


@dataclass
class Timings:
    outcomes: Counter[str] = field(default_factory=Counter)
    buckets: Counter[float] = field(default_factory=Counter)
    total_s: float = 0


def counted(action: str, outcome: str, seconds: float) -> list[RedisCommand]:
    """Return the commands that count one step, to be sent within the write that ends it."""
    bucket = next(bound for bound in BUCKETS_S if seconds <= bound)
    return [
        ("HINCRBY", keys.TIMINGS, f"{action} {outcome} {bucket}", 1),
        ("HINCRBYFLOAT", keys.TIMINGS, f"{action} {outcome} {_SUM}", f"{seconds:.6f}"),
    ]


def by_action(redis: Redis) -> dict[str, Timings]:
    found: dict[str, Timings] = defaultdict(Timings)
    stored: Any = redis.hgetall(keys.TIMINGS)
    for name, value in stored.items():
        action, outcome, bucket = name.decode().rsplit(" ", 2)
        if bucket == _SUM:
            found[action].total_s += float(value)
        else:
            found[action].outcomes[outcome] += int(value)
            found[action].buckets[float(bucket)] += int(value)
    return dict(found)
