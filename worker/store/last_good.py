"""Caches an outside service's last answers, to save calls and to go on while it is down."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from worker import clock
from worker.errors import Retry, TaskWorkerError

T = TypeVar("T")

MAX_QUESTIONS = 16


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    time: float

    def is_younger_than(self, seconds: float) -> bool:
        return 0 <= clock.now() - self.time < seconds


class LastGood(Generic[T]):
    """One process's cache of one service. After a failure, the service is not called for `pause_s`."""

    def __init__(self, pause_s: float, failures: tuple[type[TaskWorkerError], ...] = (Retry,)) -> None:
        self.answers: dict[Hashable, Answer[T]] = {}
        self._pause_s = pause_s
        self._failures = failures
        self._failure: TaskWorkerError | None = None
        self._failed_at = -math.inf

    def is_fresh(self, question: Hashable, max_age_s: float) -> bool:
        return question in self.answers and self.answers[question].is_younger_than(max_age_s)

    def remember(self, question: Hashable, value: T, asked: float) -> None:
        """Take over an answer that another process got at the time `asked`."""
        self.answers[question] = Answer(value, asked)

    def get(
        self, question: Hashable, ask: Callable[[], T], max_age_s: float
    ) -> tuple[Answer[T] | None, TaskWorkerError | None]:
        """Return a fresh answer. Failing that, return the last one, if there is any, with the failure."""
        last = self.answers.get(question)
        if last and last.is_younger_than(max_age_s):
            return last, None
        if time.monotonic() - self._failed_at < self._pause_s:
            return last, self._failure
        asked = clock.now()
        try:
            answer = Answer(ask(), asked)
        except self._failures as error:
            self._failure, self._failed_at = error.with_traceback(None), time.monotonic()
            return last, error
        if len(self.answers) >= MAX_QUESTIONS:
            self.answers.clear()
        self.answers[question] = answer
        return answer, None
