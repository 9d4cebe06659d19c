"""Which schedds may have a DAG that a record lacks.

A restore cannot be told from any other start of Redis. So a task that is older than the latest start may be
behind each schedd, until a look at that schedd has compared its DAGs with the records.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

from redis import Redis, ResponseError

from worker import clock
from worker.store import keys


class Restarts:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def note_compared(self, schedd: str) -> None:
        """Each task that this schedd shows to be behind has been noted as such."""
        noted = float(self._redis.hget(keys.COMPARED, schedd) or 0)
        if not self._started() < noted < math.inf:
            self._redis.hset(keys.COMPARED, schedd, clock.now())

    def note_abandoned(self, schedd: str) -> None:
        """No task waits for it, until it has answered again."""
        self._redis.hset(keys.COMPARED, schedd, "inf")

    def used_schedds(self) -> set[str]:
        return {name.decode() for name in self._redis.smembers(keys.SCHEDDS)}

    def collected_up_to(self, schedd: str) -> int:
        """Return the highest sequence number of a collected DAG that this Redis knows of."""
        return int(self._redis.hget(keys.COLLECTED_UP_TO, schedd) or 0)

    def note_collected_up_to(self, schedd: str, number: int) -> None:
        self._redis.hset(keys.COLLECTED_UP_TO, schedd, number)

    def behind(self, limit: int) -> list[str]:
        """Return some of the tasks that have a DAG which their record lacks."""
        return [name.decode() for name in self._redis.srandmember(keys.BEHIND, limit)]

    def note_behind(self, tasks: Collection[str]) -> None:
        if tasks:
            self._redis.sadd(keys.BEHIND, *tasks)

    def forget_behind(self, task: str) -> None:
        self._redis.srem(keys.BEHIND, task)

    def is_behind(self, task: str) -> bool:
        return bool(self._redis.sismember(keys.BEHIND, task))

    def in_doubt(self, task: str, schedds: Iterable[str]) -> set[str]:
        """Return those of these schedds that must answer before the task may go by its record."""
        started, created = self._started(), self._redis.zscore(keys.ALL, task) or 0
        # In this order, since a look notes the tasks first and then its schedd.
        compared = {name.decode(): float(at) for name, at in self._redis.hgetall(keys.COMPARED).items()}
        if self.is_behind(task):
            return {schedd for schedd in schedds if compared.get(schedd) != math.inf}
        return {schedd for schedd in schedds if created < started and compared.get(schedd, 0) <= started}

    def _started(self) -> float:
        try:
            server = self._redis.info("server")
        except ResponseError:  # its access rules hide it
            return 0
        return float(server["server_time_usec"] // 10**6 - server["uptime_in_seconds"])
