"""What a task's jobs have used, and what the next such task should ask for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from worker.model import exit_codes
from worker.model.history import JobHistory
from worker.model.jobs import Attempt, JobState
from worker.settings import Settings

MEMORY_MARGIN = 1.25
WRAPPER_MB = 50
"""Added for the wrapper, since a job reports only the memory of its program."""
TIME_MARGIN = 1.5
"""Sites differ in speed."""
START_MIN = 10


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


def usage_of(jobs: Iterable[JobHistory], settings: Settings) -> Usage | None:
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
    wall = [_wall_s(attempt) for _, attempt in measured]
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
    cores = max(job.node.asked.cores for job, _ in measured)
    if cores > 1 and busy_cores < cores / 2:
        advised["numCores"] = max(1, math.ceil(busy_cores))
    return Usage(len(measured), median(memory), max(memory), median(wall), max(wall), busy_cores, advised)


def _wall_s(attempt: Attempt) -> float:
    """Count set-up and stage-out too, as the limit on run time does."""
    whole = attempt.ended - attempt.started if attempt.ended and attempt.started else 0
    return max(whole, attempt.wall_s or 0)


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
