"""Each schedd's last day, and what operators did to it. Only Flower reads this."""

from contextlib import suppress
from typing import Any, TypeVar

from redis import Redis

from worker import clock
from worker.errors import Fail
from worker.model.base import DAY, Frozen, dump, load
from worker.model.record import Event
from worker.store import keys

SAMPLE_S = 300
MAX_EVENTS = 20
# Workers that restart sample early.
_MAX_SAMPLES = 2 * DAY // SAMPLE_S

T = TypeVar("T")


class Sample(Frozen, frozen=True, kw_only=True):
    """A schedd at one moment."""

    time: float
    state: str
    """In the words of `taskworker schedds`."""
    ready: bool = False
    reachable: bool = True
    dags: int = 0
    waiting: int = 0
    running: int = 0
    idle: int = 0
    held: int = 0
    failures: int = 0
    """Failed submissions, ever."""


class ScheddHistory:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def add(self, schedd: str, sample: Sample) -> None:
        key, pipeline = keys.history(schedd), self._redis.pipeline()
        pipeline.rpush(key, dump(sample)).ltrim(key, -_MAX_SAMPLES, -1).expire(key, DAY).execute()

    def last_day(self, schedd: str) -> list[Sample]:
        """Return the samples, oldest first."""
        now = clock.now()
        samples = (s for s in self._read(keys.history(schedd), Sample) if now - DAY <= s.time <= now)
        return sorted(samples, key=lambda sample: sample.time)

    def note(self, schedd: str, text: str) -> None:
        key, pipeline = keys.timeline(schedd), self._redis.pipeline()
        pipeline.rpush(key, dump(Event(clock.now(), text))).ltrim(key, -MAX_EVENTS, -1).execute()

    def timeline(self, schedd: str) -> list[Event]:
        return self._read(keys.timeline(schedd), Event)

    def _read(self, key: str, kind: type[T]) -> list[T]:
        """Leaves out what is damaged, or comes from a newer release."""
        found = []
        for data in self._redis.lrange(key, 0, -1):
            with suppress(ValueError, Fail):
                found.append(load(data, kind))
        return found
