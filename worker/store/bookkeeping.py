"""What the recurring actions remember from one run to the next. Losing it costs at most some work."""

import time
from typing import Any

from redis import Redis

from worker.model.base import DAY
from worker.model.record import Record
from worker.store import keys


class Bookkeeping:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def last_seated(self) -> dict[str, float]:
        """Return when each user was last given a seat from the queue."""
        stored = self._redis.zrange(keys.LAST_SEATED, 0, -1, withscores=True)
        return {user.decode(): when for user, when in stored}

    def note_seated(self, user: str) -> None:
        self._redis.zadd(keys.LAST_SEATED, {user: time.time()})

    def explained(self) -> set[str]:
        """Return the tasks that may hold an `idle_reason`, even if they have ended."""
        return {name.decode() for name in self._redis.smembers(keys.EXPLAINED)}

    def note_explained(self, name: str) -> None:
        self._redis.sadd(keys.EXPLAINED, name)

    def forget_explained(self, name: str) -> None:
        self._redis.srem(keys.EXPLAINED, name)

    def proxy_end(self, record: Record, number: int) -> float | None:
        """Return when the proxy ends that a round was last given; None if it has its first."""
        stored = self._redis.get(keys.proxy(record.name, number))
        return float(stored) if stored else None

    def note_proxy_end(self, record: Record, number: int, ends: float) -> None:
        self._redis.set(keys.proxy(record.name, number), ends, exat=int(record.expires) + 1)

    def claim_orphan_search(self) -> bool:
        """One caller a day is told yes."""
        return bool(self._redis.set(keys.ORPHANS_SOUGHT, 1, nx=True, ex=DAY))
