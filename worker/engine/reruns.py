"""Which failed and killed jobs a user's resubmit request reruns, and with what."""

from collections.abc import Collection, Mapping
from functools import cache

from worker.engine.admission import limited
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.history import JobHistory
from worker.model.jobs import JobState, Resources
from worker.model.record import Record
from worker.model.request import ResubmitRequest
from worker.settings import Settings


def _obstacle(job: JobHistory) -> str | None:
    if job.state not in (JobState.FAILED, JobState.KILLED):
        return f"is {job.state}"
    return None if job.round.token or not job.round.adopted else "ran in a DAG whose results we cannot read"


def can_be_rerun(job: JobHistory) -> bool:
    return _obstacle(job) is None


def chosen_by_user(
    wish: ResubmitRequest,
    record: Record,
    jobs: Mapping[str, JobHistory],
    settings: Settings,
    already_asked: Collection[str] = (),
) -> tuple[dict[str, Resources], list[str]]:
    """Return the jobs with their new resources, and warnings. All of the request is granted, or none."""
    excused = set(record.excused)

    def obstacle(job_id: str) -> str | None:
        if job_id not in jobs:
            return "does not exist"
        if job_id in already_asked:
            return "is already about to run again"
        if job_id in excused:
            return "has handed its work to a later stage"
        return _obstacle(jobs[job_id])

    if blocked := [f"job {job_id} {why}" for job_id in wish.job_ids if (why := obstacle(job_id))]:
        raise Refuse(
            f"Nothing was resubmitted. Only failed or killed jobs can be, and {', '.join(blocked[:10])}."
        )
    chosen = wish.job_ids or [job_id for job_id in jobs if not obstacle(job_id)]
    if not chosen:
        raise Refuse("There is nothing to resubmit: the task has no failed job that could run again.")

    fields = ("memory_mb", "runtime_min", "priority", "whitelist", "blacklist")
    changes = {field: value for field in fields if (value := getattr(wish, field)) is not None}

    @cache
    def granted(before: Resources) -> tuple[Resources, list[str]]:
        return limited(replace(before, avoid=(), **changes), settings.limits, resubmit=True)

    grants = {job_id: granted(jobs[job_id].last_asked) for job_id in chosen}
    warnings = sorted({warning for _, warnings in grants.values() for warning in warnings})
    return {job_id: asked for job_id, (asked, _) in grants.items()}, warnings
