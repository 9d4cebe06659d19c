"""The time as Redis has it, so that all hosts agree on when a step is due or a task expires.

A process that has no Redis, such as `taskworker plan`, uses its own host's clock.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

_ASK_EVERY_S = 60
_JUMP_S = 0.5


class _Reading(NamedTuple):
    offset: float
    """Redis's time less the monotonic clock."""
    local_offset: float
    """This host's time less the monotonic clock. It jumps when the clock is set, or the host has slept."""
    good_until: float


class _Clock:
    """Uses no lock, since a worker forks. `_reading` is only ever replaced as a whole."""

    def __init__(self, ask: Callable[[], float | None]) -> None:
        self._ask = ask
        self._reading: _Reading | None = None

    def now(self) -> float:
        reading = self._reading
        if (
            reading is None
            or time.monotonic() > reading.good_until
            or abs(_local_offset() - reading.local_offset) > _JUMP_S
        ):
            reading = self._read()
        return time.monotonic() + reading.offset if reading else time.time()

    def _read(self) -> _Reading | None:
        if old := self._reading:  # other threads need not wait for a Redis that hangs
            self._reading = old._replace(good_until=time.monotonic() + _ASK_EVERY_S)
        before, theirs, after = time.monotonic(), self._ask(), time.monotonic()
        if theirs is not None:
            # Redis read its clock at some moment of the call. Take the one that agrees best with this host.
            local = _local_offset()
            offset = min(max(local, theirs - after), theirs - before)
            was_quick = after - before < _JUMP_S
            self._reading = _Reading(offset, local, after + (_ASK_EVERY_S if was_quick else 1))
        return self._reading


def _local_offset() -> float:
    return time.time() - time.monotonic()


_clock: _Clock | None = None


def follow(ask: Callable[[], float | None] | None) -> None:
    """From now on take the time from `ask`, which returns None while Redis does not answer."""
    global _clock
    _clock = _Clock(ask) if ask else None


def now() -> float:
    """Return Redis's time in Unix seconds. Redis is asked once a minute, and when this host's clock jumps."""
    return _clock.now() if _clock else time.time()
