"""The run time of a job that has no limit, as on an existing pool, and that of jobs which share a slot."""

NO_TIME_LIMIT_MIN = 10_000_000
MOST_PER_SLOT = 100
"""By then a slot's own cost is negligible, and more jobs would only be lost with it."""
BETWEEN_JOBS_MIN = 1
"""A shared slot has this for each job, to stop it and to pack its result."""


def time_limit(runtime_min: int) -> int | None:
    return runtime_min if runtime_min < NO_TIME_LIMIT_MIN else None


def slot_minutes(runtime_min: int, jobs: int) -> int:
    return jobs * (runtime_min + BETWEEN_JOBS_MIN) if jobs > 1 and time_limit(runtime_min) else runtime_min


def share_of(slot_min: int, jobs: int) -> int:
    """Return the run time that each of so many jobs can have in a slot."""
    return max(slot_min // jobs - BETWEEN_JOBS_MIN, 1) if jobs > 1 and time_limit(slot_min) else slot_min


def jobs_that_fit(runtime_min: int, slot_min: int) -> int:
    if not time_limit(slot_min):
        return MOST_PER_SLOT
    return max(min(slot_min // (runtime_min + BETWEEN_JOBS_MIN), MOST_PER_SLOT), 1)
