"""Records in Redis which task waits for which recall rule. Recalls keep nothing else in Redis."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.exceptions import LockError, RedisError

from plugins.data.input_rules import RuleKey
from worker.api import Frozen, Retry, Services, dump, key_prefix, load

_PREFIX = key_prefix("tape_recall")


class Claim(Frozen, frozen=True, kw_only=True):
    """Says that a task needs a rule. It is stored first, so that a crash cannot leave an unknown rule."""

    task: str
    key: RuleKey
    wish: str
    """The artifact that holds the task's RecallRequest."""
    since: float
    rule: str | None = None
    """The rule's id, once Rucio has created it."""
    rule_ends: float | None = None
    """When the rule expires. If the rule is gone before then, somebody has deleted it."""
    arrived: bool = False


class ClaimsLocked(Retry):
    """Another process is changing this user's rules."""


class Claims:
    """The claims of one user's tasks. A rule belongs to a user, so only that user's tasks can share it."""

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
        """Hold the user's lock, or raise ClaimsLocked.

        Without it, a task could join a rule that another is withdrawing, or two could take the same quota.
        The lock expires soon unless it is renewed, so a dead worker does not keep it.
        """
        lock = self._redis.lock(self._lock, timeout=self._lock_s, thread_local=False)
        if not lock.acquire(blocking=False):
            raise ClaimsLocked("Another recall of the same user is being changed.")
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
