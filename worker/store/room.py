"""How much room Redis and the artifact store have. New work is refused before either is quite full."""

from contextlib import suppress
from typing import Any

from redis import Redis, RedisError, ResponseError
from redis.exceptions import OutOfMemoryError

from worker import clock
from worker.errors import Refuse
from worker.model.base import Frozen, dump, load
from worker.settings import Settings
from worker.store import keys

REDIS, ARTIFACTS = "redis", "artifacts"
_IN_WORDS = {REDIS: "Redis", ARTIFACTS: "artifact store"}
_MEASURE_LASTS_S = 900


class Space(Frozen, frozen=True, kw_only=True):
    free: int | None = None
    """Bytes; None if there is no limit, or none that we can see."""
    low: bool = False
    """Less than twice the reserve is free, so the operator is alerted."""
    full: bool = False
    """New work is refused."""

    @classmethod
    def of(cls, free: int, reserve: float) -> "Space":
        return cls(free=free, low=free <= 2 * reserve, full=free <= reserve)


class Room:
    """Reads only Redis, so that an artifact store that hangs holds up no request."""

    def __init__(self, redis: Redis, settings: Settings) -> None:
        self._redis: Any = redis
        self._settings = settings

    def check(self) -> None:
        """Raise Refuse if there is no room for new work."""
        for store, space in self.spaces().items():
            if space.full:
                raise self.refusal(store)
        memory = self._memory() or {}
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
            raise Refuse(
                "The service takes no new work, since its Redis deletes tasks when memory is short: "
                f"maxmemory-policy is {policy}, and must be noeviction. Contact {self._settings.contact}.",
                "no_room",
            )

    def refusal(self, store: str) -> Refuse:
        return Refuse(
            f"The service's {_IN_WORDS[store]} is full, so it takes no new work at present. Tasks under way "
            f"can still be killed. Try again later, or contact {self._settings.contact}.",
            "no_room",
        )

    def spaces(self) -> dict[str, Space]:
        return {REDIS: self.in_redis(), ARTIFACTS: self.in_artifacts()}

    def _memory(self) -> dict[str, Any] | None:
        try:
            return dict(self._redis.info("memory"))
        except ResponseError:  # its access rules hide it
            return None

    def in_redis(self) -> Space:
        if (memory := self._memory()) is None:
            return self._tried()
        if not (limit := memory.get("maxmemory")):
            return Space()
        free = limit - memory["used_memory"] + memory.get("mem_not_counted_for_evict", 0)
        return Space.of(max(free, 0), limit * self._settings.storage.redis_reserve_percent / 100)

    def _tried(self) -> Space:
        try:
            self._redis.within_limit("SET", keys.DOCTOR, 1, "EX", 60)
        except OutOfMemoryError:
            return Space.of(0, 0)
        return Space()

    def in_artifacts(self) -> Space:
        """As a worker last measured it."""
        stored = self._redis.get(keys.ARTIFACT_SPACE)
        return load(stored, Space) if stored else Space()

    def note_in_artifacts(self, space: Space) -> None:
        lasts_s = max(_MEASURE_LASTS_S, 3 * self._settings.engine.cleanup_interval_s)
        self._redis.set(keys.ARTIFACT_SPACE, dump(space), ex=int(lasts_s))

    def note_refused(self, size: int) -> None:
        """The artifact store had no room for a file. Where its limit is hidden, only this tells of it."""
        with suppress(RedisError):
            self._redis.zadd(keys.REFUSED_SIZES, {size: size})
            self._redis.zremrangebyrank(keys.REFUSED_SIZES, 0, -101)

    def take_refused(self) -> list[int]:
        """Return the sizes of the files that were refused since the last call."""
        return [int(size) for size, _ in self._redis.zpopmax(keys.REFUSED_SIZES, 1000)]

    def discard(self, task: str, after_s: float = 0) -> None:
        """Have a task's artifacts deleted, unless it has a record by then."""
        self._redis.zadd(keys.DISCARDED, {task: clock.now() + after_s})

    def discarded(self) -> list[str]:
        return [name.decode() for name in self._redis.zrangebyscore(keys.DISCARDED, "-inf", clock.now())]

    def has_record(self, task: str) -> bool:
        """Also one that cannot be read."""
        return bool(self._redis.exists(keys.task(task)))

    def forget_discarded(self, task: str) -> None:
        self._redis.zrem(keys.DISCARDED, task)
