"""How times, numbers and states are shown. Templates have this module as `w`."""

import time
from collections.abc import Mapping

from worker.clock import now as redis_time
from worker.model.history import state_after_attempts as state_after_attempts
from worker.model.history import status_in_words as status_in_words
from worker.model.jobs import JobState
from worker.model.run_time import time_limit as time_limit
from worker.model.states import Status

GOOD, BUSY, WARN, BAD, OVER = "good", "busy", "warn", "bad", "over"
"""Tones, which are classes in the style sheet."""

_TONES = {
    Status.COMPLETED: GOOD,
    Status.FAILED: BAD,
    Status.SUBMITFAILED: BAD,
    Status.KILLFAILED: BAD,
    Status.SUBMITREFUSED: WARN,
    Status.KILLED: OVER,
}
_FIRST_IN_A_BAR = (JobState.FINISHED, JobState.TRANSFERRING, JobState.RUNNING, JobState.IDLE)


def tone(status: Status) -> str:
    return _TONES.get(status, BUSY)


def in_bar_order(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    states = dict.fromkeys((*_FIRST_IN_A_BAR, *JobState, *counts))
    return [(str(state), counts[state]) for state in states if counts.get(state)]


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{share if share in (0, 1) else min(max(share, 0.001), 0.999):.1%}".replace(".0%", "%")


def size(count: int) -> str:
    for unit, power in (("TB", 40), ("GB", 30), ("MB", 20), ("kB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count} B"


def utc(when: float) -> str:
    """In UTC, like Flower's rows and the task's log."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(when))


def now() -> str:
    return time.strftime("%H:%M:%S UTC", time.gmtime())


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(when: float) -> str:
    return f"{duration(redis_time() - when)} ago"
