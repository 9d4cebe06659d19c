"""Which task counts on which rule. All that recalls keep in Redis."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.exceptions import LockError, RedisError

from plugins.data.input_rules import RuleKey
from worker.api import Frozen, Retry, Services, dump, key_prefix, load

_PREFIX = key_prefix("tape_recall")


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
        self._lock_s = services.settings.engine.lease_s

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
    def locked(self) -> Iterator[None]:
        """Keep one task from joining a rule while another withdraws it, and two from taking the same quota.

        Like a step's lease it is short and renewed, so that a dead worker soon loses it.
        """
        lock = self._redis.lock(self._lock, timeout=self._lock_s, thread_local=False)
        if not lock.acquire(blocking=False):
            raise Busy("Another recall of the same user is being changed.")
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(self._lock_s / 4):
                with suppress(RedisError):
                    lock.reacquire()

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
            with suppress(LockError):
                lock.release()
