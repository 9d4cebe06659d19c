"""Tasks that read other tasks' outputs, linked by `input_task` backwards, and to a merge by `merged_as`."""

import math

from worker.contracts.services import Services
from worker.contracts.storage import TaskStore, Unreadable
from worker.model.base import DAY
from worker.model.record import Record
from worker.store import keys
from worker.store.recoveries import last_change, with_recoveries
from worker.store.workers import workers_settings


def merge_of(store: TaskStore, record: Record) -> Record | None:
    """Return the task that merges this task's outputs, or those of the task that it recovers."""
    name = (with_recoveries(store, record)[0] if record.recovers else record).merged_as
    return store.get(name) if name else None


def with_merge(store: TaskStore, record: Record) -> list[Record]:
    """Return a task and its merge, each followed by its recoveries. `record` may be any of them."""
    tasks = with_recoveries(store, record)
    source = store.get(tasks[0].input_task) if tasks[0].input_task else None
    if source and source.merged_as == tasks[0].name:
        return [*with_recoveries(store, source), *tasks]
    merge = merge_of(store, tasks[0])
    return [*tasks, *(with_recoveries(store, merge) if merge else ())]


def readers_of(store: TaskStore, name: str) -> list[str]:
    return store.up_to(keys.readers(name), math.inf, -1)


def other_readers(store: TaskStore, tasks: list[Record]) -> list[str]:
    """Return the further tasks whose input these are. While there is one, these are not deleted."""
    names = [task.name for task in tasks]
    return [reader for name in names for reader in readers_of(store, name) if reader not in names]


def outputs_expire(services: Services, record: Record) -> float | None:
    """Return when the workers will delete a task with its outputs; None while no date is set."""
    if not record.ended:
        return None
    try:
        tasks = with_merge(services.store, record)
    except Unreadable:
        return None
    changed = math.inf if other_readers(services.store, tasks) else last_change(tasks)
    keep_days = workers_settings(services.redis, services.settings).engine.keep_days
    return changed + keep_days * DAY if math.isfinite(changed + keep_days) else None
