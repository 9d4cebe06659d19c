"""Runs the recurring actions, in a process that every worker keeps beside its pool.

They are not Celery tasks: so they neither wait behind a backlog nor bury the rows in Flower.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import structlog
from redis import RedisError
from redis.lock import Lock

from worker import logs
from worker.contracts.actions import RecurringAction
from worker.contracts.services import Services
from worker.engine.startup import recurring_actions
from worker.errors import TaskWorkerError
from worker.store import recurring, workers
from worker.store.connection import trouble
from worker.store.published import publish

MAX_RUNS = 32
"""Of one action at once, in one housekeeper."""
MAX_HUNG = 16
"""A thread cannot be stopped. With this many that hang, the process must make way for a new one."""
_REPEAT_TROUBLE_S = 10


@dataclass
class _Duty:
    name: str
    action: RecurringAction
    period: float
    places: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_RUNS))
    starter: threading.Thread | None = None
    """Lists the subjects, and starts a run for each that is due."""
    next_check: float = 0


@dataclass(frozen=True)
class _Call:
    """A call of an action's own code: `run` with its lock, or `subjects` with neither subject nor lock."""

    duty: _Duty
    subject: str | None = None
    lock: Lock | None = None
    started: float = field(default_factory=time.monotonic)


class Housekeeper:
    """A lock in Redis is held during a run and for one period after it, so that workers share the work.

    `tick` calls no action's code. Whoever takes a call out of `_calls`, its own thread or the tick that gives
    up on it, settles it.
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
        self._duties = [
            _Duty(name, action, period)
            for name, action in recurring_actions(services).items()
            if (period := action.period(services.settings))
        ]

    @property
    def clogged(self) -> bool:
        self._hung = [thread for thread in self._hung if thread.is_alive()]
        return len(self._hung) >= MAX_HUNG

    def tick(self) -> None:
        for thread, call in self._calls.copy().items():
            overdue = time.monotonic() > call.started + self._limit_s
            if overdue and self._calls.pop(thread, None) is not None:
                self._give_up(thread, call)
        if self._is_due("heartbeat", workers.BEAT_S):
            publish(self._services.redis, self._services.settings)
            workers.beat(self._services.redis, self._worker)
        if self._is_due("renewal", self._hold_s / 4):
            self._hold_all(self._hold_s)
        for duty in self._duties:
            if time.monotonic() >= duty.next_check and not (duty.starter and duty.starter.is_alive()):
                duty.next_check = time.monotonic() + min(duty.period / 4, 5)
                duty.starter = _in_thread(self._start_runs, duty)

    def release(self) -> None:
        """Let another worker take over at once."""
        self._released = True
        self._hold_all(0)
        workers.leave(self._services.redis, self._worker)

    def tell_of(self, error: RedisError) -> None:
        """Every action meets the same trouble, several times a second."""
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
                recurring.hold(call.lock, seconds)

    def _start_runs(self, duty: _Duty) -> None:
        """Goes through all the subjects before they are listed again, so that the last get their runs too."""
        redis = self._services.redis
        with self._logged(duty):
            with self._timed(_Call(duty)):
                subjects = list(duty.action.subjects(self._services))
            if threading.current_thread() in self._hung:
                return  # its list is old, and another thread has its place
            running = {call.subject for call in self._calls.copy().values() if call.duty is duty}
            for subject in recurring.unlocked(redis, duty.name, [s for s in subjects if s not in running]):
                self._start(duty, subject)

    def _start(self, duty: _Duty, subject: str) -> None:
        duty.places.acquire()
        try:
            redis = self._services.redis
            if not self._released and (lock := recurring.take(redis, duty.name, subject, self._hold_s)):
                _in_thread(self._run, _Call(duty, subject, lock))
                return
        except BaseException:
            duty.places.release()
            raise
        duty.places.release()

    def _run(self, call: _Call) -> None:
        with self._logged(call.duty, subject=call.subject), self._timed(call):
            call.duty.action.run(self._services, call.subject or "")

    @contextmanager
    def _timed(self, call: _Call) -> Iterator[None]:
        self._calls[threading.current_thread()] = call
        try:
            yield
        finally:
            if self._calls.pop(threading.current_thread(), None):
                self._settle(call)
                recurring.note_sound(self._services.redis, call.duty.name, call.subject)

    @contextmanager
    def _logged(self, duty: _Duty, **details: object) -> Iterator[None]:
        structlog.contextvars.bind_contextvars(action=duty.name)
        try:
            yield
        except RedisError as error:
            self.tell_of(error)
        except TaskWorkerError as error:
            logs.get_logger().warning(str(error), **details)
        except (Exception, SystemExit):
            logs.get_logger().exception("Unexpected error", **details)

    def _settle(self, call: _Call) -> None:
        if call.lock:
            call.duty.places.release()
            recurring.hold(call.lock, call.duty.period)

    def _give_up(self, thread: threading.Thread, call: _Call) -> None:
        duty = call.duty
        self._hung.append(thread)
        if call.lock is None:
            duty.starter = None
        frame = sys._current_frames().get(thread.ident or 0)
        logs.get_logger().error(
            f"{duty.name} has not returned within {self._limit_s:g} s, and will be run again.",
            action=duty.name,
            subject=call.subject,
            where="".join(traceback.format_stack(frame, limit=5)) if frame else None,
        )
        self._settle(call)
        # Long enough to last until the next run has hung too, also on a housekeeper that must start first.
        remember_s = 2 * (self._limit_s + duty.period) + 60
        recurring.note_hung(self._services.redis, duty.name, call.subject, remember_s)


def _in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
