"""Chooses the failed jobs that are run again automatically, and their resources."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from worker.engine.admission import memory_cap
from worker.model import exit_codes
from worker.model.base import replace
from worker.model.history import JobHistory
from worker.model.id_ranges import from_ranges
from worker.model.jobs import JobState, Resources, StoppedBy
from worker.model.record import Record, RoundState
from worker.model.request import TaskRequest
from worker.settings import Settings

STAGES_BEFORE_TAIL = ("probe", "processing")
"""The lumis of jobs that fail in these stages go to the tail, and the jobs are not run again."""


@dataclass(frozen=True)
class Rerun:
    asked: Resources
    why: str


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
    if job.state is not JobState.FAILED:
        return None
    asked, jobs, limits = job.node.asked, settings.jobs, settings.limits
    is_lost = bool(job.node.attempts) and job.node.attempts[-1].exit_code == exit_codes.RESULT_LOST
    if job.node.stopped_by is StoppedBy.ABANDON or (is_lost and job.round.state is RoundState.ABANDONED):
        return Rerun(asked, "their schedd was given up")
    if job.node.stopped_by is StoppedBy.HOLD:
        return Rerun(asked, "their DAG was held and released")
    if not job.node.attempts or job.round.stage in STAGES_BEFORE_TAIL:
        return None
    last = job.node.attempts[-1]
    if last.exit_code == exit_codes.MEMORY and raise_limits:
        # Round up to 100 MB, so that jobs which failed in the same way ask for the same amount.
        wanted = math.ceil(max(asked.memory_mb, last.memory_mb or 0) * jobs.memory_factor / 100) * 100
        memory = min(wanted, memory_cap(asked.cores, limits, resubmit=True))
        return Rerun(replace(asked, memory_mb=memory), "more memory") if memory > asked.memory_mb else None
    if last.exit_code == exit_codes.WALL_TIME and raise_limits and not job.hung(jobs.hung_below):
        minutes = min(math.ceil(asked.runtime_min * jobs.runtime_factor), limits.max_runtime_min)
        return (
            Rerun(replace(asked, runtime_min=minutes), "more time") if minutes > asked.runtime_min else None
        )
    codes = jobs.other_site_exit_codes
    if last.exit_code in (*codes, *(code % 256 for code in codes)) and len(asked.avoid) < jobs.retries:
        return Rerun(replace(asked, avoid=(*asked.avoid, last.site or "unknown")), "another site")
    return None
