"""Which jobs a user's request kills or reruns, which are rerun automatically, and with what resources."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from worker.engine.admission import check_disk, disk_cap, limited, memory_cap
from worker.errors import Refuse
from worker.model import exit_codes
from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.history import JobHistory
from worker.model.jobs import JobState, Resources, StoppedBy, as_ranges, from_ranges
from worker.model.record import Record, RoundState
from worker.model.request import LOCAL, ResubmitRequest, TaskRequest
from worker.settings import Settings
from worker.settings.core import JobSettings

STAGES_BEFORE_TAIL = ("probe", "processing")
"""The lumis of jobs that fail in these stages go to the tail, and the jobs are not run again."""
DISK_FACTOR, LEAST_RAISED_DISK_MB = 2, 2000
"""The factor is larger than that for memory, since the first request is often only the pool's default."""


def _obstacle(job: JobHistory, *, also_finished: bool = False) -> str | None:
    if job.state is JobState.FINISHED and not also_finished:
        return "is finished, and runs again only with --force"
    if not job.state.final:
        return f"is {job.state}"
    return None if job.round.token or not job.round.adopted else "ran in a DAG whose results we cannot read"


def can_be_rerun(job: JobHistory) -> bool:
    return _obstacle(job) is None


def with_unread_input(record: Record) -> set[str]:
    """Return the finished jobs whose unread input a resubmit tries again.

    That takes new job ids, so it is not done for a task from a front end.
    """
    return from_ranges(record.incomplete_jobs) if record.origin == LOCAL else set()


def still_wanted(request: ResubmitRequest, record: Record, jobs: Mapping[str, JobHistory]) -> ResubmitRequest:
    """Return an accepted request without the jobs that have been killed or rerun since."""
    killed, unread = from_ranges(record.killed_jobs), with_unread_input(record)
    ids = tuple(job_id for job_id in request.job_ids if job_id not in killed)
    if request.job_ids and not ids:
        raise Refuse("Its jobs have been killed since.")
    ready = tuple(i for i in ids if not _obstacle(jobs[i], also_finished=request.force or i in unread))
    return replace(request, job_ids=ready or ids)


def with_own_jobs(
    request: ResubmitRequest, record: Record, jobs: Mapping[str, JobHistory]
) -> ResubmitRequest | None:
    """For a task that has been recovered: return the request if all its jobs have succeeded before."""
    own = {job.id for job in jobs.values() if job.once_succeeded} - {*record.excused}
    wanted = {job.id for job in jobs.values() if can_be_rerun(job)} | with_unread_input(record)
    ids = request.job_ids or tuple(job_id for job_id in jobs if job_id in own and job_id in wanted)
    return replace(request, job_ids=ids) if ids and own.issuperset(ids) else None


def unfinished(jobs: Mapping[str, JobHistory]) -> set[str]:
    return {job.id for job in jobs.values() if not job.has_succeeded}


def chosen_by_user(
    request: ResubmitRequest,
    record: Record,
    jobs: Mapping[str, JobHistory],
    settings: Settings,
    already_asked: Collection[str] = (),
) -> tuple[dict[str, Resources], list[str]]:
    """Return the jobs with their new resources, and warnings. All of the request is granted, or none."""
    if request.force and not request.job_ids:
        raise Refuse("--force runs finished jobs again, and so needs --jobids to say which.")
    if request.force and record.origin != LOCAL:
        raise Refuse(f"--force is not for a task from {record.origin}, which has recorded its jobs' files.")
    excused, unread = set(record.excused), with_unread_input(record)

    def obstacle(job_id: str) -> str | None:
        if job_id not in jobs:
            return "does not exist"
        if job_id in already_asked:
            return "is already about to run again"
        if job_id in excused:
            return "has handed its work to a later stage"
        if jobs[job_id].state is JobState.FINISHED and jobs[job_id].round.stage == "probe":
            return "is a probe, which keeps no output"
        return _obstacle(jobs[job_id], also_finished=request.force or job_id in unread)

    if blocked := [f"job {job_id} {why}" for job_id in request.job_ids if (why := obstacle(job_id))]:
        raise Refuse(f"Nothing was resubmitted: {'; '.join(blocked[:10])}.")
    chosen = request.job_ids or [job_id for job_id in jobs if not obstacle(job_id)]
    if not chosen:
        raise Refuse("There is nothing to resubmit: the task has no failed job that could run again.")

    check_disk(request.disk_mb, settings)
    fields = ("memory_mb", "disk_mb", "runtime_min", "priority", "whitelist", "blacklist")
    changes = {field: value for field in fields if (value := getattr(request, field)) is not None}

    @cache
    def granted(before: Resources, first: Resources) -> tuple[Resources, list[str]]:
        asked = replace(before, avoid=(), per_slot=first.per_slot, **changes)
        return limited(asked, settings.limits, resubmit=True)

    grants = {job_id: granted(jobs[job_id].last_asked, jobs[job_id].parts[0][1].asked) for job_id in chosen}
    warnings = sorted({warning for _, warnings in grants.values() for warning in warnings})
    return {job_id: asked for job_id, (asked, _) in grants.items()}, warnings


def with_resubmit_request(
    record: Record, request: ResubmitRequest, jobs: Mapping[str, JobHistory], settings: Settings
) -> Record:
    """Add a resubmit request to the record, or raise Refuse. Killed jobs that it leaves out stay killed."""
    killed = from_ranges(record.killed_jobs) | (unfinished(jobs) if record.kill else set())
    has_nothing_to_rerun = unfinished(jobs) <= {*record.excused} and not with_unread_input(record)
    if record.kill and jobs and request == ResubmitRequest() and has_nothing_to_rerun:
        return record.with_event("The task was asked to go on.")
    asked_for = {job_id for earlier in record.resubmits for job_id in earlier.job_ids} - killed
    reruns, warnings = chosen_by_user(request, record, jobs, settings, asked_for)
    record = record.with_warnings(warnings, until_resubmit=True)
    return replace(
        record.with_event(f"A resubmission of {len(reruns)} job(s) was asked for."),
        resubmits=(*record.resubmits, replace(request, job_ids=tuple(reruns))),
        killed_jobs=as_ranges(killed - reruns.keys() - {*record.excused}),
    )


def with_killed(
    record: Record, job_ids: Collection[str], jobs: Mapping[str, JobHistory], *, transfers: bool
) -> Record:
    """Mark jobs as killed. One that has succeeded is skipped, since it may have done so a moment ago.

    With `transfers`, a job whose files still wait for a delivery is killed too, and loses its outputs.
    """
    if unknown := [job_id for job_id in job_ids if job_id not in jobs]:
        raise Refuse(f"Nothing was killed. The task has no job {some_of(unknown)}.")
    before = from_ranges(record.killed_jobs)
    new = set() if record.ended else unfinished(jobs).intersection(job_ids) - before - {*record.excused}
    if new:
        record = record.with_event(f"The user asked to kill job(s) {some_of(new)}.")
    waiting = {job_id for job_id in job_ids if transfers and jobs[job_id].node.deliveries}
    for round_ in record.rounds:
        if own := {job_id for job_id in waiting if jobs[job_id].round.number == round_.number}:
            given_up = as_ranges(from_ranges(round_.transfers_given_up) | own)
            record = replace(record.with_round(round_.number, transfers_given_up=given_up), deliver_at=0)
            record = record.with_event(f"The user gave up the transfers of job(s) {some_of(own)}.")
    return replace(record, killed_jobs=as_ranges(before | new | waiting))


@dataclass(frozen=True)
class Rerun:
    asked: Resources
    why: str
    before_next_stage: bool = False
    """With automatic splitting: the next stage must not take over the job's input in place of this rerun."""
    delay_s: float = 0
    """Counted from the job's failure."""


def reruns_for(
    jobs: Iterable[JobHistory], record: Record, request: TaskRequest, settings: Settings
) -> dict[str, Rerun]:
    """Return, by id, the failed jobs that will get a new round without their user asking for it."""
    left_alone = {*record.excused, *from_ranges(record.killed_jobs)}
    return {
        job.id: rerun
        for job in jobs
        if job.id not in left_alone and (rerun := rerun_for(job, settings, raise_limits=request.raise_limits))
    }


def rerun_for(job: JobHistory, settings: Settings, *, raise_limits: bool = True) -> Rerun | None:
    """Return what a failed job asks for in its next round, or None if it stays failed."""
    if job.state is not JobState.FAILED:
        return None
    asked, jobs, limits = job.node.asked, settings.jobs, settings.limits
    is_lost = bool(job.node.attempts) and job.node.attempts[-1].exit_code == exit_codes.RESULT_LOST
    if job.node.stopped_by is StoppedBy.ABANDON or (is_lost and job.round.state is RoundState.ABANDONED):
        return Rerun(asked, "their schedd was given up")
    if job.node.stopped_by is StoppedBy.HOLD:
        return Rerun(asked, "their DAG was held and released", before_next_stage=True)
    if job.node.stopped_by is StoppedBy.REFUSAL:
        # A user's resubmit starts the count again. The delay gives a full queue time to drain.
        count = len(job.refused_by) % (jobs.retries + 1)
        delay_s = jobs.retry_delay_s if count > 1 else 0
        return Rerun(asked, "a schedd refused them", True, delay_s) if count else None
    if job.node.stopped_by is StoppedBy.NEIGHBOUR:
        return Rerun(asked, "their slot did not get to them", before_next_stage=True)
    if job.node.stopped_by is StoppedBy.SLOT:
        return Rerun(replace(asked, per_slot=1), "their shared slot was lost", before_next_stage=True)
    if job.node.stopped_by is StoppedBy.RETRY:
        return Rerun(replace(asked, per_slot=1), "a retry", True, jobs.retry_delay_s)
    if not job.node.attempts or job.node.may_have_succeeded:
        return None
    last = job.node.attempts[-1]
    if jobs.max_raises is not None:
        ended_alike = sum(attempt.exit_code == last.exit_code for attempt in job.attempts)
        raise_limits = raise_limits and ended_alike <= jobs.max_raises
    if raise_limits and (disk_mb := more_disk(job, settings)):
        return Rerun(replace(asked, disk_mb=disk_mb), "more disk", job.round.stage in STAGES_BEFORE_TAIL)
    if job.round.stage in STAGES_BEFORE_TAIL:
        return None
    if last.exit_code == exit_codes.MEMORY and raise_limits:
        # Round up to 100 MB, so that jobs which failed in the same way ask for the same amount.
        wanted = math.ceil(max(asked.memory_mb, last.memory_mb or 0) * jobs.memory_factor / 100) * 100
        memory = min(wanted, memory_cap(asked.cores, limits, resubmit=True))
        return Rerun(replace(asked, memory_mb=memory), "more memory") if memory > asked.memory_mb else None
    if last.exit_code == exit_codes.WALL_TIME and raise_limits and not job.hung(jobs.hung_below):
        minutes = min(math.ceil(asked.runtime_min * jobs.runtime_factor), limits.max_runtime_min)
        # A longer request leads to other slots in some pools. In others, no request lifts a machine's limit.
        may_help = minutes > asked.runtime_min and _times_cut_short(job, jobs) <= jobs.retries
        return Rerun(replace(asked, runtime_min=minutes), "more time") if may_help else None
    codes = jobs.other_site_exit_codes
    if last.exit_code in (*codes, *(code % 256 for code in codes)) and len(asked.avoid) < jobs.retries:
        return Rerun(replace(asked, avoid=(*asked.avoid, last.site or "unknown")), "another site")
    return None


def more_disk(job: JobHistory, settings: Settings) -> int | None:
    """Return the MB that a job should ask for, if it was removed for disk and the limit allows more."""
    last = job.last_attempt
    if last is None or last.exit_code != exit_codes.DISK or last.disk_mb is None:
        return None
    had = max(job.last_asked.disk_mb or 0, last.disk_mb)
    wanted = max(math.ceil(had * DISK_FACTOR / 1000) * 1000, LEAST_RAISED_DISK_MB)
    return min(wanted, disk_cap(settings)) if disk_cap(settings) > had else None


def _times_cut_short(job: JobHistory, jobs: JobSettings) -> int:
    """Count the attempts that a machine has stopped for their run time before they had used their own."""
    return sum(
        attempt.exit_code == exit_codes.WALL_TIME
        and (attempt.wall_s or 0) < node.asked.runtime_min * jobs.seconds_per_minute
        for _, node in job.parts
        for attempt in node.attempts
    )
