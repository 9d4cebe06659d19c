"""Tracks the DAGs that Redis may have forgotten in a restore: a record lacks them, or they have no record.

A restore looks like any other start of Redis. So for a task that is older than the latest start, each schedd
may have a DAG that the record lacks, until a poll has compared that schedd's DAGs with the records.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from redis import Redis, ResponseError

from worker import clock
from worker.model.base import DAY
from worker.store import keys


class Restarts:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def note_compared(self, schedd: str) -> None:
        """Call this after `note_behind` for all tasks that are behind this schedd."""
        noted = float(self._redis.hget(keys.COMPARED, schedd) or 0)
        if not self._started() < noted < math.inf:
            self._redis.hset(keys.COMPARED, schedd, clock.now())

    def forget_compared(self, schedds: Iterable[str]) -> None:
        """Afterwards `not_compared` tells which of them have yet to be polled again."""
        for schedd in schedds:
            if float(self._redis.hget(keys.COMPARED, schedd) or 0) < math.inf:
                self._redis.hdel(keys.COMPARED, schedd)

    def not_compared(self, schedds: Iterable[str]) -> list[str]:
        return [schedd for schedd in schedds if not self._redis.hexists(keys.COMPARED, schedd)]

    def note_abandoned(self, schedd: str) -> None:
        """Let no task wait for this schedd, until it answers again."""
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
        """Return those of these schedds that must answer before the task's record can be trusted."""
        started, created = self._started(), self._redis.zscore(keys.ALL, task) or 0
        # In this order, since a poll notes the tasks first and then its schedd.
        compared = {name.decode(): float(at) for name, at in self._redis.hgetall(keys.COMPARED).items()}
        if self.is_behind(task):
            return {schedd for schedd in schedds if compared.get(schedd) != math.inf}
        return {schedd for schedd in schedds if created < started and compared.get(schedd, 0) <= started}

    def _started(self) -> float:
        try:
            server = self._redis.info("server")
        except ResponseError:  # its access rules forbid INFO
            return 0
        return float(server["server_time_usec"] // 10**6 - server["uptime_in_seconds"])


_REMEMBERED_S = 7 * DAY
_NOTED_EVERY_S = 600


class UnknownDag(NamedTuple):
    schedd: str
    cluster: int
    task: str
    live: bool


def unknown_dags(redis: Any) -> list[UnknownDag]:
    """Return those that were seen within the last week."""
    stored = redis.zrangebyscore(keys.UNKNOWN_DAGS, clock.now() - _REMEMBERED_S, "+inf", withscores=True)
    found = []
    for member, seen in stored:
        schedd, cluster, state, task = member.decode().split(" ", 3)
        is_live = state == "live" and seen > clock.now() - 3 * _NOTED_EVERY_S
        found.append(UnknownDag(schedd, int(cluster), task, is_live))
    return found


def note_unknown_dags(redis: Any, dags: Collection[UnknownDag]) -> list[UnknownDag]:
    """Store that these were seen, and return those that are new or have changed their state."""
    if not dags:
        return []

    def member(dag: UnknownDag, live: bool) -> str:
        return f"{dag.schedd} {dag.cluster} {'live' if live else 'over'} {dag.task}"

    now, members = clock.now(), [member(dag, dag.live) for dag in dags]
    noted = list(zip(dags, redis.zmscore(keys.UNKNOWN_DAGS, members), strict=True))
    if due := [dag for dag, seen in noted if (seen or 0) < now - _NOTED_EVERY_S]:
        redis.zadd(keys.UNKNOWN_DAGS, {member(dag, dag.live): now for dag in due})
        redis.zrem(keys.UNKNOWN_DAGS, *(member(dag, not dag.live) for dag in due))
        redis.zremrangebyscore(keys.UNKNOWN_DAGS, "-inf", now - _REMEMBERED_S)
    return [dag for dag, seen in noted if seen is None]
