"""Applies a user's request to kill or resubmit jobs."""

from collections.abc import Collection, Mapping
from functools import cache

from worker.engine.admission import limited
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.history import JobHistory
from worker.model.id_ranges import as_ranges, from_ranges
from worker.model.jobs import JobState, Resources
from worker.model.record import Record
from worker.model.request import LOCAL, ResubmitRequest
from worker.settings import Settings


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

    fields = ("memory_mb", "runtime_min", "priority", "whitelist", "blacklist")
    changes = {field: value for field in fields if (value := getattr(request, field)) is not None}

    @cache
    def granted(before: Resources) -> tuple[Resources, list[str]]:
        return limited(replace(before, avoid=(), **changes), settings.limits, resubmit=True)

    grants = {job_id: granted(jobs[job_id].last_asked) for job_id in chosen}
    warnings = sorted({warning for _, warnings in grants.values() for warning in warnings})
    return {job_id: asked for job_id, (asked, _) in grants.items()}, warnings


def with_wish(
    record: Record, request: ResubmitRequest, jobs: Mapping[str, JobHistory], settings: Settings
) -> Record:
    """Add a resubmit request to the record, or raise Refuse. Killed jobs that it leaves out stay killed."""
    killed = from_ranges(record.killed_jobs) | (unfinished(jobs) if record.kill else set())
    has_nothing_to_rerun = unfinished(jobs) <= {*record.excused} and not with_unread_input(record)
    if record.kill and jobs and request == ResubmitRequest() and has_nothing_to_rerun:
        return record.with_event("The task was asked to go on.")
    asked_for = {job_id for earlier in record.resubmits for job_id in earlier.job_ids} - killed
    reruns, warnings = chosen_by_user(request, record, jobs, settings, asked_for)
    return replace(
        record.with_warnings(warnings).with_event(f"A resubmission of {len(reruns)} job(s) was asked for."),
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
