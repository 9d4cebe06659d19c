"""What the recurring actions remember from one run to the next. Losing it costs at most some work."""

from collections.abc import Collection
from typing import Any, NamedTuple

from redis import Redis

from worker import clock
from worker.model.base import DAY
from worker.model.record import Record
from worker.store import keys

WEEK = 7 * DAY
_NOTED_EVERY_S = 600
_PUT_OFF_S = 20

# KEYS: a task, then queues. ARGV: its name, and when it is next due.
_PUT_OFF = """
for at = 2, #KEYS do
    if redis.call('EXISTS', KEYS[1]) == 1 then
        redis.call('ZADD', KEYS[at], 'XX', ARGV[2], ARGV[1])
    else
        redis.call('ZREM', KEYS[at], ARGV[1])
    end
end
"""


class UnknownDag(NamedTuple):
    schedd: str
    cluster: int
    task: str
    live: bool


class Bookkeeping:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis

    def last_seated(self) -> dict[str, float]:
        """Return when each user was last given a seat from the queue."""
        stored = self._redis.zrange(keys.LAST_SEATED, 0, -1, withscores=True)
        return {user.decode(): when for user, when in stored}

    def note_seated(self, user: str) -> None:
        self._redis.zadd(keys.LAST_SEATED, {user: clock.now()})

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

    def put_off(self, name: str, *queues: str) -> None:
        """Keep a task that cannot be served from standing before all others that are due.

        A name that has no task is taken out. Without `queues`, this is done in all those of the engine.
        """
        queues = queues or (keys.DUE, keys.TO_COLLECT, keys.TO_DELIVER)
        self._redis.register_script(_PUT_OFF)([keys.task(name), *queues], [name, clock.now() + _PUT_OFF_S])

    def merge_collecting_queues(self) -> None:
        """Move the tasks that format 2 kept in its second queue to the only one."""
        for name, due in self._redis.zrange(keys.TO_COLLECT_SLOWLY, 0, -1, withscores=True):
            self._redis.zadd(keys.TO_COLLECT, {name: due}, nx=True)
            self._redis.zrem(keys.TO_COLLECT_SLOWLY, name)

    def collected_up_to(self, schedd: str) -> int:
        """Return the highest mark of a collected DAG that this Redis has accounted for."""
        return int(self._redis.hget(keys.COLLECTED_UP_TO, schedd) or 0)

    def note_collected_up_to(self, schedd: str, mark: int) -> None:
        self._redis.hset(keys.COLLECTED_UP_TO, schedd, mark)

    def behind(self, limit: int) -> list[str]:
        """Return some tasks of which a schedd has a DAG that their record lacks."""
        return [name.decode() for name in self._redis.srandmember(keys.BEHIND, limit)]

    def note_behind(self, names: Collection[str]) -> None:
        if names:
            self._redis.sadd(keys.BEHIND, *names)

    def forget_behind(self, name: str) -> None:
        self._redis.srem(keys.BEHIND, name)

    def unknown_dags(self) -> list[UnknownDag]:
        """Return the DAGs of this design that were seen within a week, and whose task has no record."""
        stored = self._redis.zrangebyscore(keys.UNKNOWN_DAGS, clock.now() - WEEK, "+inf", withscores=True)
        found = []
        for member, seen in stored:
            schedd, cluster, state, task = member.decode().split(" ", 3)
            is_live = state == "live" and seen > clock.now() - 3 * _NOTED_EVERY_S
            found.append(UnknownDag(schedd, int(cluster), task, is_live))
        return found

    def note_unknown_dags(self, dags: Collection[UnknownDag]) -> list[UnknownDag]:
        """Return those that are news."""
        if not dags:
            return []

        def member(dag: UnknownDag, live: bool) -> str:
            return f"{dag.schedd} {dag.cluster} {'live' if live else 'over'} {dag.task}"

        now, members = clock.now(), [member(dag, dag.live) for dag in dags]
        noted = list(zip(dags, self._redis.zmscore(keys.UNKNOWN_DAGS, members), strict=True))
        if due := [dag for dag, seen in noted if (seen or 0) < now - _NOTED_EVERY_S]:
            self._redis.zadd(keys.UNKNOWN_DAGS, {member(dag, dag.live): now for dag in due})
            self._redis.zrem(keys.UNKNOWN_DAGS, *(member(dag, not dag.live) for dag in due))
            self._redis.zremrangebyscore(keys.UNKNOWN_DAGS, "-inf", now - WEEK)
        return [dag for dag, seen in noted if seen is None]
