"""Runs the recurring actions, in a process that every worker keeps beside its pool.

They are not Celery tasks: so they neither wait behind a backlog nor bury the rows in Flower.
"""

import os
import signal
import sys
import threading
import time
import uuid
from typing import Any

import structlog
from redis import RedisError

from worker import logs
from worker.contracts.actions import RecurringAction
from worker.contracts.registry import RECURRING
from worker.errors import TaskWorkerError
from worker.services import Services
from worker.settings.loading import load_settings
from worker.store import workers

TICK_S = 0.1

_EXPIRE_IF_OURS = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
"""


class Housekeeper:
    """A key in Redis is held during a run and for one period after it, so that workers share the work."""

    def __init__(self, services: Services, worker: str) -> None:
        self._services = services
        self._worker = worker
        self._hold_s = services.settings.engine.lease_s
        self._expire = services.redis.register_script(_EXPIRE_IF_OURS)
        self._running: dict[str, str] = {}
        self._next_check: dict[str, float] = {}
        self._actions = {
            name: (action, period)
            for name in services.settings.chains.recurring
            if (period := (action := services.plugin(RECURRING, name)).period(services.settings))
        }

    def tick(self) -> None:
        if self._is_due("heartbeat", workers.BEAT_S):
            workers.beat(self._services.redis, self._worker)
        if self._is_due("renewal", self._hold_s / 4):
            for key, holder in list(self._running.items()):
                self._hold(key, holder, self._hold_s)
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
        key, holder = f"tw:recurring:{name}:{subject}", uuid.uuid4().hex
        if key not in self._running and self._services.redis.set(
            key, holder, nx=True, px=int(self._hold_s * 1000)
        ):
            self._running[key] = holder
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
            self._hold(key, self._running.pop(key), period)
        except RedisError:
            logs.get_logger().warning("Redis is away", subject=subject)

    def _hold(self, key: str, holder: str, seconds: float) -> None:
        self._expire([key], [holder, max(1, int(seconds * 1000))])

    def release(self) -> None:
        """Let another worker take over at once."""
        workers.leave(self._services.redis, self._worker)
        for key, holder in list(self._running.items()):
            self._hold(key, holder, 0)


def main(worker_pid: int) -> None:
    stopping = threading.Event()

    def stop(*_: Any) -> None:
        stopping.set()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    services = Services(load_settings(), in_worker=True)
    logs.configure(services.settings.log_level, keep=services.store.append_log)
    housekeeper = Housekeeper(services, workers.worker_id(worker_pid))
    while os.getppid() == worker_pid and not stopping.is_set():
        try:
            housekeeper.tick()
        except RedisError:
            logs.get_logger().warning("Redis is away")
            time.sleep(1)
        time.sleep(TICK_S)
    try:
        housekeeper.release()
    finally:
        services.condor.close()
        os._exit(0)  # runs in progress are safe to cut


if __name__ == "__main__":
    main(int(sys.argv[1]))
