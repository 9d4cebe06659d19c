"""What is too slow to read while a page loads: a task's ledger, and a job's log.

A page shows the last reading. If a new one is due, the page's script asks for it, and then refreshes.
"""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from worker.errors import TaskWorkerError

T = TypeVar("T")


@dataclass(frozen=True)
class Reading(Generic[T]):
    value: T | None = None
    at: float = 0
    """When the reading of `value` began."""
    problem: str = ""
    """Why the latest try has failed. `value` is then from an earlier one."""
    due: float = 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due


class Readings(Generic[T]):
    """The last few readings. A subject must change whenever an earlier reading of it would mislead."""

    def __init__(self, keep: int, pause_s: float, cost_factor: float = 0) -> None:
        """The next reading is due after `pause_s`, plus `cost_factor` times as long as the last one took."""
        self._keep, self._pause_s, self._cost_factor = keep, pause_s, cost_factor
        self._last: dict[Hashable, Reading[T]] = {}
        self._lock = threading.Lock()

    def last(self, subject: Hashable) -> Reading[T]:
        with self._lock:
            return self._last.get(subject, Reading())

    def renew(self, subject: Hashable, read: Callable[[], T]) -> None:
        last, at, began = self.last(subject), time.time(), time.monotonic()
        if not last.is_due:
            return
        try:
            value, now = read(), time.monotonic()
            new = Reading(value, at, due=now + self._pause_s + self._cost_factor * (now - began))
        except TaskWorkerError as error:
            new = replace(last, problem=str(error), due=time.monotonic() + self._pause_s)
        with self._lock:
            self._last.pop(subject, None)
            self._last[subject] = new
            if len(self._last) > self._keep:
                del self._last[next(iter(self._last))]
