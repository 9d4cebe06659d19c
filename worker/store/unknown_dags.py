"""The DAGs that a poll has found, and whose task has no record. `doctor` and the metrics report them."""

from collections.abc import Collection
from typing import Any, NamedTuple

from worker import clock
from worker.model.base import DAY
from worker.store import keys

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
