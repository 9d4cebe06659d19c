"""What all workers know of each schedd: its ScheddStats, and for Flower its last day and its drains."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from redis import Redis

from worker import clock
from worker.contracts.condor import Stats
from worker.errors import Fail
from worker.model.base import DAY, Frozen, dump, format_of, load
from worker.model.record import Event
from worker.settings.core import ScheddSettings
from worker.store import keys

RECENT = 50
MAX_EVENTS = 20
_FORMAT = format_of(Stats)

# ARGV: success (1 or 0), now, seconds or task, cluster or error, failures that rest it, rest time, format.
# One task's failures alone never rest a schedd: the fault may be the task's, and others would wait.
_COUNT_TRY = f"""
local key, good = KEYS[1], ARGV[1] == '1'
local recent = (redis.call('HGET', key, 'recent') or '') .. (good and '+' or '-')
redis.call('HSET', key, 'recent', string.sub(recent, -{RECENT}))
redis.call('HSETNX', key, 'format', ARGV[7])
redis.call('HINCRBY', key, good and 'successes' or 'failures', 1)
if good then
    redis.call('HINCRBYFLOAT', key, 'total_s', ARGV[3])
    local slowest = math.max(tonumber(ARGV[3]), tonumber(redis.call('HGET', key, 'slowest_s') or '0'))
    redis.call('HSET', key, 'last_success', ARGV[2], 'last_cluster', ARGV[4], 'last_s', ARGV[3],
               'slowest_s', tostring(slowest))
    redis.call('HDEL', key, 'failures_in_a_row', 'rest_until', 'first_to_fail')
else
    redis.call('HSET', key, 'last_failure', ARGV[2], 'last_error', ARGV[4])
    redis.call('HSETNX', key, 'first_to_fail', ARGV[3])
    if redis.call('HGET', key, 'first_to_fail') ~= ARGV[3] then
        redis.call('HSET', key, 'first_to_fail', '*')
    end
    local in_a_row = redis.call('HINCRBY', key, 'failures_in_a_row', 1)
    if in_a_row >= tonumber(ARGV[5]) and redis.call('HGET', key, 'first_to_fail') == '*' then
        redis.call('HSET', key, 'rest_until', tostring(ARGV[2] + ARGV[6]))
    end
end
return redis.call('HGETALL', key)
"""

_CLAIM_PROBE = """
local rest_until = redis.call('HGET', KEYS[1], 'rest_until')
if not rest_until then return 1 end
if tonumber(rest_until) > tonumber(ARGV[1]) then return 0 end
redis.call('HSET', KEYS[1], 'rest_until', tostring(ARGV[1] + ARGV[2]))
return 1
"""

# KEYS: the stats and the timeline. ARGV: drained (1 or 0), and the event. Resuming also ends a rest.
_SET_DRAINED = f"""
local changes = (redis.call('HGET', KEYS[1], 'drained') or '0') ~= ARGV[1]
redis.call('HSET', KEYS[1], 'drained', ARGV[1])
if ARGV[1] == '0' then
    changes = redis.call('HDEL', KEYS[1], 'rest_until') == 1 or changes
    redis.call('HDEL', KEYS[1], 'failures_in_a_row', 'first_to_fail')
end
if changes then
    redis.call('RPUSH', KEYS[2], ARGV[2])
    redis.call('LTRIM', KEYS[2], -{MAX_EVENTS}, -1)
end
"""


class ScheddStats:
    def __init__(self, redis: Redis, settings: ScheddSettings) -> None:
        self._redis: Any = redis
        self._settings = settings
        self._count_try = redis.register_script(_COUNT_TRY)
        self._claim_probe = redis.register_script(_CLAIM_PROBE)

    def get(self, schedd: str) -> Stats:
        return _parse(self._redis.hgetall(keys.stats(schedd)))

    def get_many(self, schedds: Sequence[str]) -> dict[str, Stats]:
        pipeline = self._redis.pipeline(transaction=False)
        for schedd in schedds:
            pipeline.hgetall(keys.stats(schedd))
        return dict(zip(schedds, map(_parse, pipeline.execute()), strict=True))

    def success(self, schedd: str, cluster: int, seconds: float) -> Stats:
        return self._count(schedd, 1, seconds, cluster)

    def failure(self, schedd: str, error: str, task: str) -> Stats:
        return self._count(schedd, 0, task, error[:1000])

    def _count(self, schedd: str, good: int, subject: float | str, detail: int | str) -> Stats:
        rest = (self._settings.rest_after, self._settings.rest_s, _FORMAT.version)
        flat: Any = self._count_try([keys.stats(schedd)], [good, clock.now(), subject, detail, *rest])
        return _parse(dict(zip(flat[::2], flat[1::2], strict=True)))

    def claim_probe(self, schedd: str) -> bool:
        """Whether a task may go to this schedd. After a rest, only one caller is told yes."""
        return bool(self._claim_probe([keys.stats(schedd)], [clock.now(), self._settings.rest_s]))

    def set_drained(self, schedd: str, drained: bool, by: str = "A program") -> None:
        """If that changes anything, the schedd's timeline says so, and who did it."""
        event = dump(Event(clock.now(), f"{by} {'drained' if drained else 'resumed'} it."))
        self._redis.eval(_SET_DRAINED, 2, keys.stats(schedd), keys.timeline(schedd), int(drained), event)

    def set_unreachable(self, schedd: str, error: str, *, silent: bool) -> None:
        self._redis.hset(keys.stats(schedd), mapping={"unreachable": error[:1000], "silent": int(silent)})

    def set_reachable(self, schedd: str) -> None:
        self._redis.hdel(keys.stats(schedd), "unreachable", "silent")


def _parse(fields: dict[bytes, bytes]) -> Stats:
    stored = {key.decode(): value.decode() for key, value in fields.items()}
    for migrate in _FORMAT.migrations_from(int(stored.get("format", 1))):
        stored = migrate(stored)
    return msgspec.convert(stored, Stats, strict=False)


SAMPLE_S = 300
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

    def timeline(self, schedd: str) -> list[Event]:
        return self._read(keys.timeline(schedd), Event)

    def _read(self, key: str, kind: type[T]) -> list[T]:
        """Leaves out what is damaged, or comes from a newer release."""
        found = []
        for data in self._redis.lrange(key, 0, -1):
            with suppress(ValueError, Fail):
                found.append(load(data, kind))
        return found
