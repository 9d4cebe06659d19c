"""Records in Redis which task waits for which recall rule, and releases a rule when no task does."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.exceptions import LockError, RedisError

from plugins.data.rucio_client import ignoring
from plugins.data.rules import RuleKey, rules_as
from plugins.data.tape.policy import ACTIVITY
from plugins.settings import DataSettings
from worker.api import (
    DAY,
    FRONTENDS,
    EventKind,
    Frozen,
    Listener,
    Retry,
    Services,
    TaskEvent,
    Unreadable,
    dump,
    get_logger,
    key_prefix,
    load,
)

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


class ReleaseRecalls(Listener):
    """Releases the rules of ended tasks. It is a listener, so that a kill never has to wait for Rucio."""

    def in_use(self) -> bool:
        return bool(self.settings.of(DataSettings).rucio_url)

    def hear(self, event: TaskEvent) -> None:
        if event.kind is not EventKind.TASK_ENDED:
            return
        claims = Claims(self.services, event.user)
        # Check all the user's claims: the step of a killed task may store its claim after that task's event.
        for task in [claim.task for claim in claims.all() if not _is_active(self.services, claim)]:
            with claims.locked():
                claim = claims.get(task)
                if claim and not _is_active(self.services, claim):  # The task may have been restarted since.
                    release(self.services, claims, claim)
                    claims.drop(claim)


def _is_active(services: Services, claim: Claim) -> bool:
    try:
        record = services.store.get(claim.task)
    except Unreadable:
        return True  # A task with a damaged record keeps its rule until it is repaired or purged.
    return record is not None and not record.ended


def release(services: Services, claims: Claims, claim: Claim) -> None:
    """Withdraw the rule, or shorten it to `keep_days` if its data has arrived. The caller holds the lock."""
    sharers = [
        c for c in claims.all() if c.key == claim.key and c.task != claim.task and _is_active(services, c)
    ]
    if not all(other.arrived for other in sharers):
        return
    settings = services.settings.of(DataSettings).recall
    with rules_as(settings.account, services.settings) as rules, ignoring("RuleNotFound"):
        rule = rules.find(claim.key)
        if rule is None or rule.activity != ACTIVITY:  # Never touch a rule that the user made.
            return
        if any(services.plugin(FRONTENDS, name).others_wait_for(rule.id) for name in FRONTENDS.entries()):
            return
        if claim.arrived or sharers or rule.state == "OK":
            if rule.seconds_left > settings.keep_days * DAY:
                rules.change(rule, lifetime=math.ceil(settings.keep_days * DAY))
            return
        rules.remove(rule)
        # A deleted rule lives for another hour, and would go on requesting files unless it is suspended.
        if rule.state != "WAITING_APPROVAL":
            rules.change(rule, state="SUSPENDED")
    get_logger().info(f"Withdrew Rucio rule {rule.id}.", task=claim.task)
