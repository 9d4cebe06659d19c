"""A task and its recoveries, linked by `recovered_as` forwards and by `recovers` backwards.

Their outputs are one result, so they expire together. Following a link may raise Unreadable.
"""

import math
from collections.abc import Iterator, Sequence

from worker.contracts.storage import TaskStore
from worker.model.record import Record
from worker.model.states import Status
from worker.store import keys

RECOVERY_SUFFIX = "_recover"


def has_taken_over(recovery: Record) -> bool:
    """A recovery that was refused before it had a DAG leaves the work with the task that it recovers."""
    return recovery.status is not Status.SUBMITREFUSED or any(r.cluster is not None for r in recovery.rounds)


def recoveries_of(store: TaskStore, record: Record) -> Iterator[Record]:
    """Yield a task's recovery, then that one's recovery, and so on. The last may have been refused."""
    seen = {record.name}
    while (name := record.recovered_as) and name not in seen and (recovery := store.get(name)):
        seen.add(name)
        yield (record := recovery)


def with_recoveries(store: TaskStore, record: Record) -> list[Record]:
    """Return the first task and then its recoveries. `record` may be any of them."""
    first = _first(store, record)
    return [first, *recoveries_of(store, first)]


def first_task(store: TaskStore, record: Record) -> str:
    """Return the task whose ledger covers this one: the first of its chain, or the task itself."""
    return _first(store, record).name if has_taken_over(record) else record.name


def _first(store: TaskStore, record: Record) -> Record:
    seen = {record.name}
    while (earlier := _recovered_task(store, record)) and earlier.name not in seen:
        seen.add(earlier.name)
        record = earlier
    return record


def _recovered_task(store: TaskStore, recovery: Record) -> Record | None:
    """A refused recovery no longer counts once its task has been resubmitted, or recovered again."""
    if recovery.recovers:
        candidates = [store.get(recovery.recovers)]
    elif RECOVERY_SUFFIX in recovery.name:  # up to format 2, a recovery did not name its task
        candidates = [*store.get_many(store.names(user=recovery.user))]
    else:
        return None
    return next((task for task in candidates if task and task.recovered_as == recovery.name), None)


def last_change(chain: Sequence[Record]) -> float:
    """Return when the last of these tasks changed; infinity until all have ended and have their files."""
    return max(keys.indexes(record).get((keys.ENDED, record.name), math.inf) for record in chain)
