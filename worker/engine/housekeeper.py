"""Runs the recurring actions, in a process that every worker keeps beside its pool.

They are not Celery tasks: so they neither wait behind a backlog nor bury the rows in Flower.
"""

import threading
import time
from contextlib import suppress

import structlog
from redis import RedisError
from redis.exceptions import LockError
from redis.lock import Lock

from worker import logs
from worker.contracts.actions import RecurringAction
from worker.contracts.services import Services
from worker.engine.startup import recurring_actions
from worker.errors import TaskWorkerError
from worker.store import keys, workers
from worker.store.published import publish


class Housekeeper:
    """A lock in Redis is held during a run and for one period after it, so that workers share the work."""

    def __init__(self, services: Services, worker: str) -> None:
        self._services = services
        self._worker = worker
        self._hold_s = services.settings.engine.lease_s
        self._running: dict[str, Lock] = {}
        self._next_check: dict[str, float] = {}
        self._actions = {
            name: (action, period)
            for name, action in recurring_actions(services).items()
            if (period := action.period(services.settings))
        }

    def tick(self) -> None:
        if self._is_due("heartbeat", workers.BEAT_S):
            publish(self._services.redis, self._services.settings)
            workers.beat(self._services.redis, self._worker)
        if self._is_due("renewal", self._hold_s / 4):
            for lock in list(self._running.values()):
                _hold(lock, self._hold_s)
        for name, (action, period) in self._actions.items():
            if self._is_due(name, min(period / 4, 5)):
                try:
                    for subject in action.subjects(self._services):
                        self._start(name, action, subject, period)
                except RedisError:
                    raise
                except Exception:
                    logs.get_logger().exception("Unexpected error", action=name)

    def _is_due(self, what: str, interval_s: float) -> bool:
        if time.monotonic() < self._next_check.get(what, 0):
            return False
        self._next_check[what] = time.monotonic() + interval_s
        return True

    def _start(self, name: str, action: RecurringAction, subject: str, period: float) -> None:
        key = keys.recurring(name, subject)
        if key in self._running:
            return
        lock = self._services.redis.lock(key, timeout=self._hold_s, blocking=False, thread_local=False)
        if lock.acquire():
            self._running[key] = lock
            threading.Thread(target=self._run, args=(name, action, subject, key, period), daemon=True).start()

    def _run(self, name: str, action: RecurringAction, subject: str, key: str, period: float) -> None:
        structlog.contextvars.bind_contextvars(action=name)
        try:
            action.run(self._services, subject)
        except (TaskWorkerError, RedisError) as error:
            logs.get_logger().warning(str(error), subject=subject)
        except Exception:
            logs.get_logger().exception("Unexpected error", subject=subject)
        try:
            _hold(self._running.pop(key), period)
        except RedisError:
            logs.get_logger().warning("Redis is away", subject=subject)

    def release(self) -> None:
        """Let another worker take over at once."""
        workers.leave(self._services.redis, self._worker)
        for lock in list(self._running.values()):
            _hold(lock, 0)


def _hold(lock: Lock, seconds: float) -> None:
    with suppress(LockError):  # it ran out, and another worker may have it
        lock.extend(max(seconds, 0.001), replace_ttl=True)
