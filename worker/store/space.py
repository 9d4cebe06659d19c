"""The free space in Redis and in the artifact store. New work is refused before either is full.

A Redis at its `maxmemory` refuses every write, even a kill. So the memory that unfinished jobs will take
is counted as used from the start, and a reserve is kept on top of that.
"""

from contextlib import suppress
from typing import Any

from redis import Redis, RedisError, ResponseError

from worker import clock
from worker.errors import Refuse
from worker.model.base import Frozen, dump, load
from worker.settings import Settings
from worker.store import keys

REDIS, ARTIFACTS = "redis", "artifacts"
_IN_WORDS = {REDIS: "Redis", ARTIFACTS: "artifact store"}
_MEASURE_LASTS_S = 900

TASK_BYTES, JOB_BYTES = 10_000, 1000
"""What a task and each of its jobs are expected to add to Redis before they end.

A job takes 0.7 kB with one attempt and 1.3 kB with two, so this allows for a retry of every second job.
"""

_SUM_OF_SCORES = """
local entries, sum = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES'), 0
for at = 2, #entries, 2 do sum = sum + entries[at] end
return {#entries / 2, sum}
"""


class Space(Frozen, frozen=True, kw_only=True):
    free: int | None = None
    """Bytes; None if there is no limit, or none that we can see."""
    low: bool = False
    """Less than twice the reserve is free, so the operator is alerted."""
    full: bool = False
    """Less than the reserve is free, so new work is refused."""

    @classmethod
    def of(cls, free: int, reserve: float) -> "Space":
        return cls(free=free, low=free <= 2 * reserve, full=free <= reserve)


class FreeSpace:
    """Reads only Redis, so that an artifact store that hangs delays no request."""

    def __init__(self, redis: Redis, settings: Settings) -> None:
        self._redis: Any = redis
        self._settings = settings

    def check(self) -> None:
        """Raise Refuse if there is no room for new work."""
        memory = self.memory() or {}
        for store, space in self._spaces(memory).items():
            if space.full:
                raise self.refusal(store)
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
            raise Refuse(
                "The service takes no new work, since its Redis deletes tasks when memory is short: "
                f"maxmemory-policy is {policy}, and must be noeviction. Contact {self._settings.contact}.",
                "no_room",
            )

    def fits(self, jobs: int) -> bool:
        """Whether Redis has memory for a new round. A task that was accepted may use half of the reserve."""
        memory = self.memory() or {}
        free = self._in_redis(memory).free
        return free is None or free - jobs * JOB_BYTES >= self._reserve(memory) / 2

    def refusal(self, store: str) -> Refuse:
        return Refuse(
            f"The service's {_IN_WORDS[store]} is full, so it takes no new work at present. "
            f"Try again later, or contact {self._settings.contact}.",
            "no_room",
        )

    def spaces(self) -> dict[str, Space]:
        return self._spaces(self.memory() or {})

    def _spaces(self, memory: dict[str, Any]) -> dict[str, Space]:
        return {REDIS: self._in_redis(memory), ARTIFACTS: self.in_artifacts()}

    def memory(self) -> dict[str, Any] | None:
        """Return Redis's `INFO memory`, or None if its access rules forbid that command."""
        try:
            return dict(self._redis.info("memory"))
        except ResponseError:
            return None

    def in_redis(self) -> Space:
        return self._in_redis(self.memory() or {})

    def _in_redis(self, memory: dict[str, Any]) -> Space:
        if not memory.get("maxmemory"):
            return Space()
        tasks, jobs = self._redis.eval(_SUM_OF_SCORES, 1, keys.UNFINISHED)
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        free = memory["maxmemory"] - used - tasks * TASK_BYTES - jobs * JOB_BYTES
        return Space.of(max(free, 0), self._reserve(memory))

    def _reserve(self, memory: dict[str, Any]) -> float:
        return float(memory["maxmemory"] * self._settings.storage.redis_reserve_percent / 100)

    def in_artifacts(self) -> Space:
        """Return the artifact store's space, as a worker last measured it."""
        stored = self._redis.get(keys.ARTIFACT_SPACE)
        return load(stored, Space) if stored else Space()

    def note_in_artifacts(self, space: Space) -> None:
        lasts_s = max(_MEASURE_LASTS_S, 3 * self._settings.engine.cleanup_interval_s)
        self._redis.set(keys.ARTIFACT_SPACE, dump(space), ex=int(lasts_s))

    def note_refused(self, size: int) -> None:
        """Record that the artifact store refused a file. On S3 or under a quota, that is the only sign."""
        with suppress(RedisError):
            self._redis.zadd(keys.REFUSED_SIZES, {size: size})
            self._redis.zremrangebyrank(keys.REFUSED_SIZES, 0, -101)

    def take_refused(self) -> list[int]:
        """Return the sizes of the files that were refused since the last call."""
        return [int(size) for size, _ in self._redis.zpopmax(keys.REFUSED_SIZES, 1000)]

    def discard(self, task: str, after_s: float = 0) -> None:
        """Queue a task's artifacts for deletion. They are kept if the task has a record by then."""
        self._redis.zadd(keys.DISCARDED, {task: clock.now() + after_s})

    def discarded(self) -> list[str]:
        return [name.decode() for name in self._redis.zrangebyscore(keys.DISCARDED, "-inf", clock.now())]

    def forget_discarded(self, task: str) -> None:
        self._redis.zrem(keys.DISCARDED, task)
