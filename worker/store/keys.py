"""The names of our Redis keys, and the indexes that follow from a record."""

from worker.model.record import Record, RoundState
from worker.model.request import LOCAL
from worker.model.states import Status

ALL = "tw:all"
DUE = "tw:due"
ENDED = "tw:ended"
OUTBOX = "tw:outbox"
WAITING = "tw:waiting"
SCHEDDS = "tw:schedds"


def task(name: str) -> str:
    return f"tw:task:{name}"


def log(name: str) -> str:
    return f"tw:log:{name}"


def of_user(user: str) -> str:
    return f"tw:user:{user}"


def in_status(status: str) -> str:
    return f"tw:status:{status}"


def watched(schedd: str) -> str:
    return f"tw:watched:{schedd}"


def seats(schedd: str) -> str:
    return f"tw:seats:{schedd}"


def queue(schedd: str) -> str:
    return f"tw:queue:{schedd}"


def indexes(record: Record | None) -> dict[tuple[str, str], float]:
    """Return (sorted set, member) with its score for every index that lists the record."""
    if record is None:
        return {}
    name = record.name
    entries = {(key, name): record.created for key in (ALL, of_user(record.user), in_status(record.status))}
    if record.requeued and record.status in (Status.NEW, Status.QUEUED):
        entries[in_status(record.status), name] = record.requeued
    if record.step and record.step.overdue is not None:
        entries[DUE, name] = record.step.overdue
    if record.ended and not record.live_rounds:
        entries[ENDED, name] = record.updated
    for key in map(queue, record.waiting_for):
        entries[key, name] = entries[WAITING, name] = record.waiting_since or 0
    for round_ in record.rounds:
        if round_.schedd is None:
            continue
        if round_.live or round_.unsent:
            entries[seats(round_.schedd), f"{name}/{round_.number}"] = 0
        if round_.live or (round_.state is RoundState.ABANDONED and not round_.swept):
            entries[watched(round_.schedd), name] = 0
    return entries


def is_reported(record: Record) -> bool:
    return record.origin != LOCAL
