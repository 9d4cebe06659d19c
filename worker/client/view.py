"""A task at one moment: its jobs, what they have used, and its JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import median
from typing import TYPE_CHECKING, Any

import msgspec

from worker import clock
from worker.contracts.storage import Unreadable
from worker.engine.reruns import can_be_rerun, with_unread_input
from worker.errors import TaskWorkerError
from worker.model import exit_codes
from worker.model.history import JobHistory, count_states, job_histories
from worker.model.job_ids import IdSet
from worker.model.jobs import JobState, from_ranges
from worker.model.record import Record
from worker.model.request import LOCAL
from worker.model.run_time import jobs_that_fit
from worker.model.states import Status
from worker.model.waiting import waiting_for
from worker.services import Services
from worker.settings import Settings
from worker.store.chains import merge_of, outputs_expire
from worker.store.recoveries import first_task, with_recoveries
from worker.store.task_jobs import TaskJobs

MEMORY_MARGIN = 1.25
WRAPPER_MB = 50
"""Added for the wrapper, since a job reports only the memory of its program."""
TIME_MARGIN = 1.5
"""Sites differ in speed."""
START_MIN = 10
SHORT_MIN, SLOT_MIN, FEWEST_SLOTS = 5, 30, 10
"""Jobs this short are advised to share slots of about this length, of which so many can run at once."""
SAMPLED = 1000
"""Of a large task, the brief `status` reads at most this many jobs in each state."""


@dataclass(frozen=True)
class Usage:
    """The memory, time and CPU that the successful attempts used."""

    jobs: int
    median_memory_mb: float
    max_memory_mb: float
    median_wall_s: float
    max_wall_s: float
    busy_cores: float
    """CPU time over wall time."""
    advised: dict[str, int]
    """What to ask for, by key of the task file. A key is left out if these jobs cannot tell."""


def usage_of(jobs: Iterable[JobHistory], settings: Settings, *, can_pack: bool = False) -> Usage | None:
    # Probe jobs stop after a fixed time, so they do not show what a real job needs.
    real = [job for job in jobs if job.round.stage != "probe"]
    measured = [
        (job, attempt)
        for job in real
        if job.state is JobState.FINISHED and (attempt := job.last_attempt) and attempt.wall_s is not None
    ]
    if not measured:
        return None
    memory = [attempt.memory_mb or 0 for _, attempt in measured]
    wall = [attempt.run_time_s for _, attempt in measured]
    cpu_s = sum((attempt.cpu_user_s or 0) + (attempt.cpu_system_s or 0) for _, attempt in measured)
    busy_cores = cpu_s / (sum(attempt.wall_s or 0 for _, attempt in measured) or 1)
    # If a job was removed for memory or time and has not finished since, its need is unknown.
    cut_short = {job.last_attempt.exit_code for job in real if job.last_attempt}
    advised = {}
    if max(memory) and exit_codes.MEMORY not in cut_short:
        needed = max(*memory, *(_outgrown_mb(job) for job, _ in measured))
        advised["maxMemoryMB"] = _up_to(needed * MEMORY_MARGIN + WRAPPER_MB, 100)
    if exit_codes.WALL_TIME not in cut_short and all(job.round.stage == "jobs" for job in real):
        minutes = max(wall) / settings.jobs.seconds_per_minute * TIME_MARGIN + START_MIN
        advised["maxJobRuntimeMin"] = min(_up_to(minutes, 5), settings.limits.max_runtime_min)
    usual_min = median(wall) / settings.jobs.seconds_per_minute
    if can_pack and usual_min < SHORT_MIN and (runtime_min := advised.get("maxJobRuntimeMin")):
        per_slot = min(
            int(SLOT_MIN / max(usual_min, 0.01)),
            max(len(real), *(job.round.size for job in real)) // FEWEST_SLOTS,
            jobs_that_fit(runtime_min, settings.limits.max_runtime_min),
        )
        if per_slot >= 2 * max(job.node.asked.per_slot for job in real):
            advised["jobsPerSlot"] = per_slot
    cores = max(job.node.asked.cores for job, _ in measured)
    if cores > 1 and busy_cores < cores / 2:
        advised["numCores"] = max(1, math.ceil(busy_cores))
    return Usage(len(measured), median(memory), max(memory), median(wall), max(wall), busy_cores, advised)


def _outgrown_mb(job: JobHistory) -> float:
    """Return the most memory at which the job was removed, which can exceed what the job reported.

    HTCondor counts all of a job's processes.
    """
    return max(
        (
            max(node.asked.memory_mb, attempt.memory_mb or 0)
            for _, node in job.parts
            for attempt in node.attempts
            if attempt.exit_code == exit_codes.MEMORY
        ),
        default=0,
    )


def _up_to(value: float, step: int) -> int:
    """Round up to a multiple of `step`. The value is capped, since a job can report any figure."""
    return math.ceil(min(value, 2**31) / step) * step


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
    merges: Sequence[Record] = ()
    """The task that merges its outputs, and the recoveries of that."""
    _services: Services | None = field(default=None, repr=False, compare=False)
    totals: Mapping[str, int] | None = None
    """Set only if `jobs` is a sample of a large task's: the number of all its jobs in each state."""

    @cached_property
    def ledger(self) -> "Ledger | None":
        """The ledger of the task and its recoveries, read on first use. None while the task has no jobs."""
        from worker.store.ledger import ledger_of, ran_elsewhere

        has_one = (self.jobs or self.status is Status.COMPLETED) and not ran_elsewhere(self.record)
        return ledger_of(self._services, self.record.name) if self._services and has_one else None

    @property
    def complete(self) -> bool | None:
        """Whether the data is whole, and merged if it is to be.

        None until the task has ended, and if that cannot be told.
        """
        return self._judgement[0]

    @property
    def verdict(self) -> str:
        """The same in words, with what is missing. Empty until the task has ended, and if it has no jobs."""
        return self._judgement[1]

    @cached_property
    def _judgement(self) -> tuple[bool | None, str]:
        """The ledger reads every job's report, which is too slow for a script that polls a running task."""
        from worker.store.ledger import ledger_of, ran_elsewhere

        unknown = "Whether the data is whole cannot be told"
        if not self.record.ended:
            return None, ""
        if ran_elsewhere(self.record):
            return None, f"{unknown}, since another TaskWorker made this task's DAG."
        try:
            ledger = self.ledger
            if ledger and ledger.complete and self.record.merged_as and self._services:
                if not (self.merges and all(merge.ended for merge in self.merges)):
                    return False, f"{ledger.verdict()} But {self.record.merged_as} has yet to merge it."
                if not (merged := ledger_of(self._services, self.merges[0].name)).complete:
                    return False, f"The unmerged data is whole. Of the merge: {merged.verdict()}"
            return (ledger.complete, ledger.verdict()) if ledger else (False, "")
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
    def outcome(self) -> Record:
        """The task that decides the exit status: this one, or once this is COMPLETED, its merge."""
        return self.merges[-1] if self.merges and self.status is Status.COMPLETED else self.record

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
        return never_started(self.record)

    @property
    def has_expired(self) -> bool:
        return clock.now() >= self.record.expires

    @property
    def is_staged(self) -> bool:
        """Whether its jobs are made in stages, as with Automatic splitting."""
        return self.record.is_staged


def never_started(record: Record) -> bool:
    return record.status is Status.SUBMITFAILED or (record.status is Status.KILLED and not record.rounds)


def view_of(services: Services, name: str, *, may_sample: bool = False) -> TaskView:
    totals = None
    if may_sample and (record := services.store.require(name)).is_large:
        jobs, totals = _sample(TaskJobs(services.store, record), record)
    else:
        record, nodes = services.store.snapshot(name)
        jobs = job_histories(record, nodes)
    stats = services.stats.get_many(sorted({round_.schedd for round_ in record.live_rounds if round_.schedd}))
    unreachable = [name for name in stats if stats[name].unreachable]
    usage = usage_of(jobs.values(), services.settings, can_pack=record.origin == LOCAL)
    merges = []
    with suppress(Unreadable):
        if merge := merge_of(services.store, record):
            merges = with_recoveries(services.store, merge)
    expire = outputs_expire(services, record)
    return TaskView(record, jobs, unreachable, usage, expire, merges, services, totals)


def _sample(jobs: TaskJobs, record: Record) -> tuple[dict[str, JobHistory], dict[str, int]]:
    """Draw from each kind of job that `status` says something of."""
    ids = [i for state in JobState if state.final for i in jobs.drawn(state, SAMPLED)]
    killed = IdSet.of_ranges(record.killed_jobs)
    ids += [i for state in JobState if not state.final for i in jobs.among(killed, state)[:SAMPLED]]
    return jobs.read({*ids, *IdSet.of_ranges(record.incomplete_jobs)[:1]}), jobs.counts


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
        "input_task": record.input_task,
        "merged_as": record.merged_as,
        "campaign": record.label and record.label.campaign,
        "sample": record.label and record.label.sample,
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
        "output_rules": record.output_rules,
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
