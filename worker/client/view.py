"""A task at one moment, and its JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from worker import clock
from worker.client.usage import Usage, usage_of
from worker.engine.reruns import can_be_rerun, with_unread_input
from worker.errors import TaskWorkerError
from worker.model.history import JobHistory, count_states, job_histories
from worker.model.id_ranges import from_ranges
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.model.states import Status
from worker.model.waiting import waiting_for
from worker.services import Services
from worker.store.expiry import outputs_expire
from worker.store.recoveries import first_task

if TYPE_CHECKING:
    from worker.model.ledger import Ledger


@dataclass(frozen=True)
class TaskView:
    """A task with its jobs, as they stood at one moment."""

    record: Record
    jobs: Mapping[str, JobHistory]
    unreachable: list[str]
    """Schedds of live rounds that do not answer, so that job states may be old."""
    usage: Usage | None = None
    """What the finished jobs used, if there are any."""
    outputs_expire: float | None = None
    """When the task and the outputs kept here are deleted. None until it and its recoveries have ended."""
    _services: Services | None = field(default=None, repr=False, compare=False)

    @cached_property
    def ledger(self) -> "Ledger | None":
        """The ledger of the task and its recoveries, read on first use. None while the task has no jobs."""
        from worker.store.ledger import ledger_of, ran_elsewhere

        has_one = self.jobs and not ran_elsewhere(self.record)
        return ledger_of(self._services, self.record.name) if self._services and has_one else None

    @property
    def complete(self) -> bool | None:
        """Whether the data is whole. None until the task has ended, and if that cannot be told."""
        return self._judgement[0]

    @property
    def verdict(self) -> str:
        """The same in words, with what is missing. Empty until the task has ended, and if it has no jobs."""
        return self._judgement[1]

    @cached_property
    def _judgement(self) -> tuple[bool | None, str]:
        """The ledger reads every job's report, which is too slow for a script that polls a running task."""
        from worker.store.ledger import ran_elsewhere

        unknown = "Whether the data is whole cannot be told"
        if not self.record.ended:
            return None, ""
        if ran_elsewhere(self.record):
            return None, f"{unknown}, since another TaskWorker made this task's DAG."
        try:
            return (self.ledger.complete, self.ledger.verdict()) if self.ledger else (False, "")
        except TaskWorkerError as error:  # the rest of the status can be shown without the artifacts
            return None, f"{unknown}: {error}"

    @property
    def first_task(self) -> str:
        """For a recovery, the name of the task that was first submitted. Otherwise the task's own name."""
        return first_task(self._services.store, self.record) if self._services else self.record.name

    @property
    def status(self) -> Status:
        return self.record.status

    @property
    def counts(self) -> dict[str, int]:
        """The number of jobs in each state."""
        return count_states(self.jobs)

    @property
    def failed(self) -> list[JobHistory]:
        """The failed jobs, except those whose work a later stage has taken over."""
        excused = set(self.record.excused)
        return [job for job in self.jobs.values() if job.state is JobState.FAILED and job.id not in excused]

    @property
    def can_run_again(self) -> list[JobHistory]:
        """The jobs that `resubmit` would take."""
        record = self.record
        if record.kill and not record.ended:
            return []
        unread = with_unread_input(record)
        jobs = (job for job in self.jobs.values() if job.id not in self._replaced_or_resubmitted)
        return [job for job in jobs if can_be_rerun(job) or job.id in unread]

    @cached_property
    def _replaced_or_resubmitted(self) -> set[str]:
        """The jobs that later jobs have replaced, or whose resubmission is already pending."""
        asked = {job_id for request in self.record.resubmits for job_id in request.job_ids}
        return {*self.record.excused, *(asked - from_ranges(self.record.killed_jobs))}

    @property
    def being_killed(self) -> list[str]:
        """Single jobs whose kill is pending."""
        killed = from_ranges(self.record.killed_jobs)
        return [
            job.id
            for job in self.jobs.values()
            if job.id in killed and not (job.state.final or job.has_succeeded)
        ]

    @property
    def never_started(self) -> bool:
        """Whether it ended before it had a DAG, so that `resubmit` would begin it anew."""
        return self.status is Status.SUBMITFAILED or (self.status is Status.KILLED and not self.record.rounds)

    @property
    def has_expired(self) -> bool:
        return clock.now() >= self.record.expires

    @property
    def is_staged(self) -> bool:
        """Whether its jobs are made in stages, as with Automatic splitting."""
        return any(round_.stage != "jobs" for round_ in self.record.rounds)


def view_of(services: Services, name: str) -> TaskView:
    record, nodes = services.store.snapshot(name)
    stats = services.stats.get_many(sorted({round_.schedd for round_ in record.live_rounds if round_.schedd}))
    jobs = job_histories(record, nodes)
    unreachable = [name for name in stats if stats[name].unreachable]
    usage = usage_of(jobs.values(), services.settings)
    return TaskView(record, jobs, unreachable, usage, outputs_expire(services, record), services)


def summary_json(record: Record) -> dict[str, Any]:
    return {
        "name": record.name,
        "user": record.user,
        "status": record.status,
        "ended": record.ended,
        "kill_pending": record.kill is not None and not record.ended,
        "created": record.created,
        "schedd": record.schedd,
        "warnings": record.warnings,
        "failure": record.failure,
        "note": record.note,
        "waiting_for": [{"kind": kind, "text": text} for kind, text in waiting_for(record)],
        "recovered_as": record.recovered_as,
        "recovers": record.recovers,
        "counts": record.counts,
    }


def task_json(view: TaskView, ids: Sequence[str] = ()) -> dict[str, Any]:
    record, excused = view.record, set(view.record.excused)
    return summary_json(record) | {
        "counts": view.counts,
        "complete": view.complete,
        "verdict": view.verdict,
        "usage": view.usage and asdict(view.usage),
        "outputs_expire": view.outputs_expire,
        "idle_reason": record.idle_reason,
        "unreachable_schedds": view.unreachable,
        "schedd_errors": record.schedd_errors,
        "rounds": [
            {
                name: getattr(round_, name)
                for name in ("number", "stage", "state", "size", "reason", "schedd", "cluster")
            }
            for round_ in record.rounds
        ],
        "jobs": [_job_json(view.jobs[job_id], job_id in excused) for job_id in ids or view.jobs],
        "timeline": [{"time": event.time, "text": event.text} for event in record.events],
    }


def _job_json(job: JobHistory, excused: bool) -> dict[str, Any]:
    last = job.last_attempt
    return {
        "id": job.id,
        "state": job.state,
        "round": job.round.number,
        "site": job.node.site,
        "condor_id": job.node.condor_id,
        "asked": msgspec.structs.asdict(job.node.asked),
        "exit_code": last and last.exit_code,
        "note": job.node.note,
        "handed_on": excused,
        "attempts": [
            {"round": round_.number, "asked": msgspec.structs.asdict(node.asked)}
            | {
                key: value
                for key, value in msgspec.structs.asdict(attempt).items()
                if key not in ("lumis", "result", "report", "awaited")
            }
            for round_, node in job.parts
            for attempt in node.attempts
        ],
    }
