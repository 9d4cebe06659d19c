"""What this plugin keeps in Redis: a Cursor in each task's record, and keys of its own."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from redis.exceptions import LockError

from plugins.crabserver.settings import CrabserverSettings
from worker.api import DAY, Command, Frozen, Record, Services, clock, dump, key_prefix, load, replace

CRABSERVER = "crabserver"
"""The `origin` of crabserver's tasks."""

_PREFIX = key_prefix("crabserver")
_TICKET = f"{_PREFIX}ticket"
_RECOVERED = f"{_PREFIX}recovered"
_REST_IS_DOWN = f"{_PREFIX}down:rest"
_CACHE_IS_DOWN = f"{_PREFIX}down:cache"
LOGS = f"{_PREFIX}logs"
_LOCK_OF_TASK = f"{_PREFIX}lock:"
_SENT_OF_TASK = f"{_PREFIX}sent:"
_HANDOVER_OF_TASK = f"{_PREFIX}handover:1:"
_CLAIMING_SINCE = f"{_PREFIX}claiming:1"

# If the task was queued again during the upload, its score has changed, and it stays in the queue.
_REMOVE_IF_UNCHANGED = """
if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1])) == tonumber(ARGV[2]) then
    redis.call('ZREM', KEYS[1], ARGV[1])
end
"""


class Cursor(Frozen, frozen=True, kw_only=True):
    """Which of crabserver's commands a task is answering. It is kept in `record.frontend`.

    A row has no command id, and crabserver has no compare-and-set. But a user cannot change a row that is
    HOLDING or QUEUED, and we write a status only to such a row. So each command goes through three states:

        taken     the row is HOLDING, and the command is in our record
        held      we have seen the row QUEUED
        answered  the row's status is the outcome, and the user can send the next command

    If a row is HOLDING again after "held", it must carry a newer command.

    The exception is a row in TAPERECALL, which its user may kill. We change that status with a call that
    keeps the row's command, and then read the row again, so that we see a kill that came in between.
    """

    command: Command | None = None
    """The command that has been taken and not yet answered."""
    found: str = "HOLDING"
    """The row's status when the command was taken."""
    held: bool = False
    refusal: str | None = None
    """Why the command was refused, if the refusal left the task unchanged."""
    serial: int = 0
    """Counts the commands."""
    ticket: int = 0
    """From `Store.draw_ticket`, when we last changed the row's status. A list of rows that was requested with
    a lower number is out of date."""
    request_ids: tuple[str, ...] = ()
    uploaded: bool = False
    """Whether the runtime files are in crabserver's cache."""
    lists_files: bool = False
    """Whether its jobs' files are reported and published. False if a release without file records took the
    task: its first jobs have no rows, and `crab report` breaks if only some finished jobs have rows."""


def cursor_of(record: Record) -> Cursor:
    return load(json.dumps(record.frontend).encode(), Cursor) if record.frontend else Cursor()


def with_cursor(record: Record, **changes: Any) -> Record:
    return replace(record, frontend=json.loads(dump(replace(cursor_of(record), **changes))))


class Sent(Frozen, frozen=True, kw_only=True):
    """A digest of what was last written to a task's row, and the reports that have failed since.

    It only saves calls, so losing it does no harm.
    """

    facts: str = ""
    failures: int = 0


@dataclass(frozen=True)
class Flag:
    """A flag in Redis that clears itself after `seconds`."""

    redis: Any
    key: str
    seconds: float

    def set(self) -> None:
        self.redis.set(self.key, 1, px=int(self.seconds * 1000) + 1)

    def is_set(self) -> bool:
        return bool(self.redis.exists(self.key))


class Store:
    def __init__(self, services: Services) -> None:
        self._redis: Any = services.redis
        self._settings = services.settings.of(CrabserverSettings)
        self.recovered = Flag(self._redis, _RECOVERED, self._settings.recovery_interval_s)
        self.rest_is_down = Flag(self._redis, _REST_IS_DOWN, self._settings.report_retry_s)
        self.cache_is_down = Flag(self._redis, _CACHE_IS_DOWN, self._settings.report_retry_s)

    def draw_ticket(self) -> int:
        """Return the next number of a counter in Redis. It orders events across workers without any clock."""
        return int(self._redis.incr(_TICKET))

    @contextmanager
    def row_lock(self, task: str) -> Iterator[Callable[[], object] | None]:
        """Lock a task's row. Yield a function that renews the lock, or None if another worker has it.

        If the lock has expired, calling that function ends the `with` block.
        """
        lock = self._redis.lock(_LOCK_OF_TASK + task, timeout=2 * self._settings.timeout_s)
        if not lock.acquire(blocking=False):
            yield None
            return
        try:
            with suppress(LockError):
                yield lock.reacquire
        finally:
            with suppress(LockError):
                lock.release()

    def sent(self, task: str) -> Sent:
        # Unlike GET, MGET raises no error if the key has another type.
        [stored] = self._redis.mget([_SENT_OF_TASK + task])
        with suppress(ValueError, msgspec.DecodeError):
            return load(stored or b"", Sent)
        return Sent()

    def note_sent(self, task: str, sent: Sent) -> None:
        self._redis.set(_SENT_OF_TASK + task, dump(sent), ex=7 * DAY)

    def decide_handover(self, task: str, wish: bool) -> bool:
        """Return whether a new task goes to the old TaskWorker. The first wish stands: workers may differ in
        their share while they restart, and crabserver may yet apply a handover that has timed out."""
        self._redis.set(_HANDOVER_OF_TASK + task, clock.now() if wish else 0, nx=True, ex=DAY)
        return bool(self.handover(task))

    def note_handover(self, task: str) -> None:
        self._redis.set(_HANDOVER_OF_TASK + task, clock.now(), ex=DAY)

    def handover(self, task: str) -> float:
        """Return when the task was handed to the old TaskWorker, or 0 if not within the last day."""
        return float(self._redis.get(_HANDOVER_OF_TASK + task) or 0)

    def note_poll(self) -> None:
        """Keep the time since which we have claimed without a break."""
        self._redis.set(_CLAIMING_SINCE, clock.now(), nx=True)
        lasts_s = 120 + 2 * int(self._settings.poll_interval_s)
        self._redis.expire(_CLAIMING_SINCE, lasts_s if self._settings.claim else 0)

    def claiming_since(self) -> float | None:
        since = self._redis.get(_CLAIMING_SINCE)
        return float(since) if since else None

    def queue_log(self, task: str, wait_s: float, *, unless_queued: bool = False) -> None:
        self._redis.zadd(LOGS, {task: clock.now() + wait_s}, nx=unless_queued)

    def next_log(self) -> tuple[str, float] | None:
        """Return a task whose log is due, and since when."""
        due = self._redis.zrangebyscore(LOGS, "-inf", clock.now(), start=0, num=1, withscores=True)
        return (due[0][0].decode(), due[0][1]) if due else None

    def settle_log(self, task: str, due: float) -> None:
        self._redis.eval(_REMOVE_IF_UNCHANGED, 1, LOGS, task, repr(due))
