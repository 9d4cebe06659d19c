"""Which task counts on which rule. All that recalls keep in Redis."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.exceptions import LockError

from plugins.data.input_rules import RuleKey
from worker.api import Frozen, Retry, Services, dump, key_prefix, load

_PREFIX = key_prefix("tape_recall")
_LOCK_S = 900


class Claim(Frozen, frozen=True, kw_only=True):
    """Stored before its rule is made, so that no crash leaves a rule that nobody knows."""

    task: str
    key: RuleKey
    wish: str
    """The artifact with the Wish."""
    since: float
    rule: str | None = None
    """Its id, once it is made."""
    rule_ends: float | None = None
    """When it is to expire, which tells an expired rule from a deleted one afterwards."""
    arrived: bool = False


class Busy(Retry):
    """Another process is changing this user's rules."""


class Claims:
    """One user's. A rule belongs to its user, so only their tasks can share it."""

    def __init__(self, services: Services, user: str) -> None:
        self._redis: Any = services.redis
        self._key = f"{_PREFIX}claims:{user}"
        self._lock = f"{_PREFIX}lock:{user}"

    def get(self, task: str) -> Claim | None:
        stored = self._redis.hget(self._key, task)
        return load(stored, Claim) if stored else None

    def all(self) -> list[Claim]:
        return [load(stored, Claim) for stored in self._redis.hvals(self._key)]

    def save(self, claim: Claim) -> Claim:
        self._redis.hset(self._key, claim.task, dump(claim))
        return claim

    def drop(self, claim: Claim) -> None:
        self._redis.hdel(self._key, claim.task)

    @contextmanager
    def locked(self, holder: str) -> Iterator[None]:
        """Keep one task from joining a rule while another withdraws it, and two from taking the same quota.

        After a crash the same `holder` has the lock again at once.
        """
        lock = self._redis.lock(self._lock, timeout=_LOCK_S)
        if not lock.acquire(blocking=False, token=holder):
            lock.local.token = holder.encode()
            try:
                lock.reacquire()
            except LockError:
                raise Busy("Another recall of the same user is being changed.") from None
        try:
            yield
        finally:
            with suppress(LockError):
                lock.release()
