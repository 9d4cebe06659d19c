"""Runs the recurring actions, in a process that every worker keeps alive beside its Celery pool.

They are not Celery tasks, so they do not wait behind queued steps or fill Flower's list of tasks.
"""

import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import structlog
from celery import bootsteps
from redis import RedisError
from redis.lock import Lock

from worker import logs
from worker.contracts.actions import RecurringAction
from worker.contracts.services import Services
from worker.engine.startup import recurring_actions
from worker.errors import TaskWorkerError
from worker.store import heartbeats, keys, workers
from worker.store.connection import trouble
from worker.store.workers import publish

MAX_RUNS = 32
"""The most runs of one action that one housekeeper has at a time."""
MAX_HUNG = 16
"""A thread cannot be stopped, so the process is replaced when this many hang."""
_REPEAT_TROUBLE_S = 10
_SHORT_S = 0.5
"""An action's subjects are listed four times a period, but with a period as short as this only once."""


@dataclass
class _ScheduledAction:
    name: str
    action: RecurringAction
    period: float
    free_runs: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_RUNS))
    starter: threading.Thread | None = None
    """Lists the subjects, and starts a run for each that is due."""
    next_check: float = 0
    latest_check: float = 0
    """How far the end of a run may put off the next check."""


@dataclass
class _Call:
    """A call of an action's own code: `run` with its lock, or `subjects` with neither subject nor lock."""

    scheduled: _ScheduledAction
    subject: str | None = None
    lock: Lock | None = None
    started: float = field(default_factory=time.monotonic)
    rest_s: float = 0


class Housekeeper:
    """Starts each recurring action when it is due.

    A lock in Redis is held during a run and for one period after it, so that only one worker does each run.
    `tick` itself calls no action's code. A call is settled by whoever removes it from `_calls`: its own
    thread when it returns, or `tick` when it passes its time limit.
    """

    def __init__(self, services: Services, worker: str) -> None:
        self._services = services
        self._worker = worker
        self._hold_s = services.settings.engine.lease_s
        self._limit_s = services.settings.engine.recurring_time_limit_s
        self._calls: dict[threading.Thread, _Call] = {}
        self._hung: list[threading.Thread] = []
        self._next: dict[str, float] = {}
        self._last_trouble = ""
        self._released = False
        self._scheduled = [
            _ScheduledAction(name, action, period)
            for name, action in recurring_actions(services).items()
            if (period := action.period(services.settings))
        ]

    @property
    def too_many_hung(self) -> bool:
        self._hung = [thread for thread in self._hung if thread.is_alive()]
        return len(self._hung) >= MAX_HUNG

    def tick(self) -> None:
        for thread, call in self._calls.copy().items():
            overdue = time.monotonic() > call.started + self._limit_s
            if overdue and self._calls.pop(thread, None) is not None:
                self._give_up(thread, call)
        if self._is_due("heartbeat", heartbeats.interval_s(self._services.settings)):
            publish(self._services.redis, self._services.settings)
            heartbeats.beat_housekeeper(self._services.redis, self._worker)
        if self._is_due("renewal", self._hold_s / 4):
            self._hold_all(self._hold_s)
        for scheduled in self._scheduled:
            if time.monotonic() >= scheduled.next_check and not (
                scheduled.starter and scheduled.starter.is_alive()
            ):
                interval = min(max(scheduled.period / 4, _SHORT_S), scheduled.period, 5)
                scheduled.next_check = time.monotonic() + interval
                scheduled.latest_check = scheduled.next_check + interval
                scheduled.starter = _in_thread(self._start_runs, scheduled)

    def release(self) -> None:
        """Let another worker take over at once."""
        self._released = True
        self._hold_all(0)
        heartbeats.leave(self._services.redis, self._worker)

    def log_redis_error(self, error: RedisError) -> None:
        """Log an error of Redis, but not each time: every action meets it, several times a second."""
        text = trouble(error)
        if self._is_due("trouble", _REPEAT_TROUBLE_S) or text != self._last_trouble:
            self._last_trouble = text
            logs.get_logger().warning(text)

    def _is_due(self, what: str, interval_s: float) -> bool:
        if time.monotonic() < self._next.get(what, 0):
            return False
        self._next[what] = time.monotonic() + interval_s
        return True

    def _hold_all(self, seconds: float) -> None:
        for thread, call in self._calls.copy().items():
            if call.lock and thread in self._calls:
                workers.hold(call.lock, seconds)

    def _start_runs(self, scheduled: _ScheduledAction) -> None:
        """Start a run for every subject that is due before listing them again, so that none is left out."""
        redis = self._services.redis
        with self._logged(scheduled):
            with self._timed(_Call(scheduled)):
                subjects = list(scheduled.action.subjects(self._services))
            if threading.current_thread() in self._hung:
                return  # the listing passed its time limit, and another thread has taken over
            running = {call.subject for call in self._calls.copy().values() if call.scheduled is scheduled}
            for subject in workers.unlocked(redis, scheduled.name, [s for s in subjects if s not in running]):
                self._start(scheduled, subject)

    def _start(self, scheduled: _ScheduledAction, subject: str) -> None:
        scheduled.free_runs.acquire()
        try:
            redis = self._services.redis
            if not self._released and (lock := workers.take(redis, scheduled.name, subject, self._hold_s)):
                _in_thread(self._run, _Call(scheduled, subject, lock))
                return
        except BaseException:
            scheduled.free_runs.release()
            raise
        scheduled.free_runs.release()

    def _run(self, call: _Call) -> None:
        with self._logged(call.scheduled, subject=call.subject), self._timed(call):
            rest_s = call.scheduled.action.run(self._services, call.subject or "")
            call.rest_s = rest_s if isinstance(rest_s, float) else 0

    @contextmanager
    def _timed(self, call: _Call) -> Iterator[None]:
        self._calls[threading.current_thread()] = call
        failed_as = None
        try:
            yield
        except (Exception, SystemExit) as error:
            failed_as = None if isinstance(error, RedisError | TaskWorkerError) else keys.CRASHED
            raise
        finally:
            if self._calls.pop(threading.current_thread(), None):
                self._settle(call)
                self._note(call, failed_as)

    @contextmanager
    def _logged(self, scheduled: _ScheduledAction, **details: object) -> Iterator[None]:
        structlog.contextvars.bind_contextvars(action=scheduled.name)
        try:
            yield
        except RedisError as error:
            self.log_redis_error(error)
        except TaskWorkerError as error:
            logs.get_logger().warning(str(error), **details)
        except (Exception, SystemExit):
            logs.get_logger().exception("Unexpected error", **details)

    def _settle(self, call: _Call) -> None:
        if call.lock:
            scheduled = call.scheduled
            scheduled.free_runs.release()
            workers.hold(call.lock, max(scheduled.period, call.rest_s))
            # A check just before the lock runs out would find nothing due, and make the pause twice as long.
            if (is_due := time.monotonic() + scheduled.period) <= scheduled.latest_check:
                scheduled.next_check = max(scheduled.next_check, is_due)

    def _give_up(self, thread: threading.Thread, call: _Call) -> None:
        scheduled = call.scheduled
        self._hung.append(thread)
        if call.lock is None:
            scheduled.starter = None
        frame = sys._current_frames().get(thread.ident or 0)
        logs.get_logger().error(
            f"{scheduled.name} has not returned within {self._limit_s:g} s, and will be run again.",
            action=scheduled.name,
            subject=call.subject,
            where="".join(traceback.format_stack(frame, limit=5)) if frame else None,
        )
        self._settle(call)
        self._note(call, keys.HUNG)

    def _note(self, call: _Call, failed_as: str | None) -> None:
        # Keep a note until the next run could have failed too, even if a new housekeeper must start first.
        remember_s = 2 * (self._limit_s + call.scheduled.period) + 60
        workers.note_run(self._services.redis, call.scheduled.name, call.subject, failed_as, remember_s)


def _in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class KeepHousekeeper(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Timer", "celery.worker.components:Pool")

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: Any = None

    def start(self, parent: Any) -> None:
        self._keep_alive()
        self._timer = parent.timer.call_repeatedly(2, self._keep_alive)

    def _keep_alive(self) -> None:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", "worker.housekeeping", str(os.getpid())]
            # glibc would give each thread a heap of its own, and each would grow to what a poll needs.
            environment = {"MALLOC_ARENA_MAX": "1", **os.environ}
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)

    def stop(self, parent: Any) -> None:
        if self._timer:
            self._timer.cancel()
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                self._process.kill()

    terminate = stop
