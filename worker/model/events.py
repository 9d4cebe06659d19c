"""The events that listener plugins receive."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

from worker import clock
from worker.model.base import Format, Frozen, replace
from worker.model.history import JobHistory
from worker.model.record import Record, RoundState
from worker.model.states import Status


class EventKind(StrEnum):
    """What has happened."""

    TASK_ACCEPTED = "task_accepted"
    ROUND_STARTED = "round_started"
    """Its DAG is at a schedd, with its files."""
    JOB_FAILED = "job_failed"
    """The job has no retry left. Only a resubmission runs it again."""
    TASK_ENDED = "task_ended"
    """Sent again when a resubmitted task ends, and also when a dry run stops."""
    CAMPAIGN_ENDED = "campaign_ended"
    """No sample can go on by itself. `task` is the last to stop, and `status` is the campaign's."""


class TaskEvent(Frozen, frozen=True, kw_only=True, omit_defaults=False):
    """Something that has happened to a task. It can arrive twice, with the same `id`."""

    _format = Format(2)

    id: str
    kind: EventKind
    time: float
    task: str
    user: str
    origin: str
    status: Status
    """The task's status at that time."""
    reason: str | None = None
    """Why the task or the job failed, or why the round was started."""
    round: int | None = None
    schedd: str | None = None
    job: str | None = None
    exit_code: int | None = None
    counts: dict[str, int] = {}
    """At the task's end: its jobs by state. At a campaign's end: its samples by status."""
    campaign: str | None = None
    """The requestName of the task's campaign."""
    sample: str | None = None


_SENT = (RoundState.SPOOLED, RoundState.STARTED)
_UNSENT = (RoundState.WAITING, RoundState.PLANNED, RoundState.COMMITTED)


def events_between(old: Record | None, new: Record) -> Iterator[TaskEvent]:
    """Derive the events from a change of the record, so that no code that changes it can forget one."""
    if old is None and not new.ended and not new.kill:
        yield _event(new, EventKind.TASK_ACCEPTED, "")
    before = old.rounds if old else ()
    for round_ in new.rounds:
        if round_.state in _SENT and (round_.number >= len(before) or before[round_.number].state in _UNSENT):
            yield _event(
                new,
                EventKind.ROUND_STARTED,
                f"/{round_.number}",
                round=round_.number,
                schedd=round_.schedd,
                reason=round_.reason,
            )
    if new.ended and not (old and old.ended):
        yield _event(new, EventKind.TASK_ENDED, f"/{new.revision}", reason=new.failure, counts=new.counts)


def campaign_ended(last: Record, status: Status, samples: Mapping[str, int]) -> TaskEvent:
    event = _event(last, EventKind.CAMPAIGN_ENDED, f"/{last.revision}", counts=dict(samples))
    return replace(event, status=status, sample=None)


def job_failed(record: Record, job: JobHistory) -> TaskEvent:
    attempt = job.last_attempt
    return _event(
        record,
        EventKind.JOB_FAILED,
        f"/{job.round.number}/{job.id}",
        round=job.round.number,
        schedd=job.round.schedd,
        job=job.id,
        exit_code=attempt.exit_code if attempt else None,
        reason=job.cause,
    )


def _event(record: Record, kind: EventKind, which: str, **details: Any) -> TaskEvent:
    return TaskEvent(
        id=f"{record.name}/{kind}{which}",
        kind=kind,
        time=clock.now(),
        task=record.name,
        user=record.user,
        origin=record.origin,
        status=record.status,
        campaign=record.label.campaign if record.label else None,
        sample=record.label.sample if record.label else None,
        **details,
    )
