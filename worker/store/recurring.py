"""The locks of recurring actions, and the list of runs that hang."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis import Redis
from redis.exceptions import LockError
from redis.lock import Lock

from worker import clock
from worker.store import keys


def unlocked(redis: Any, action: str, subjects: Sequence[str]) -> list[str]:
    holders = redis.mget([keys.recurring(action, subject) for subject in subjects]) if subjects else []
    return [subject for subject, holder in zip(subjects, holders, strict=True) if holder is None]


def take(redis: Redis, action: str, subject: str, seconds: float) -> Lock | None:
    lock: Lock = redis.lock(keys.recurring(action, subject), seconds, blocking=False, thread_local=False)
    return lock if lock.acquire() else None


def hold(lock: Lock, seconds: float) -> None:
    with suppress(LockError):  # it ran out, and another worker may have it
        lock.extend(max(seconds, 0.001), replace_ttl=True)


def note_hung(redis: Redis, action: str, subject: str | None, remember_s: float) -> None:
    """A subject of None stands for the listing of the subjects."""
    redis.zadd(keys.HUNG, {_member(action, subject): clock.now() + remember_s})
    redis.zremrangebyscore(keys.HUNG, 0, clock.now())


def note_sound(redis: Redis, action: str, subject: str | None) -> None:
    redis.zrem(keys.HUNG, _member(action, subject))


def hung(redis: Any) -> dict[str, list[str]]:
    """Return the subjects, by action, whose latest run passed the time limit."""
    found: dict[str, list[str]] = {}
    for member in redis.zrangebyscore(keys.HUNG, clock.now(), "+inf"):
        action, _, subject = member.decode().partition("\n")
        found.setdefault(action, []).append(subject)
    return found


def _member(action: str, subject: str | None) -> str:
    return action if subject is None else f"{action}\n{subject}"
