"""The run time of a job that has no limit, as on an existing pool."""

NO_TIME_LIMIT_MIN = 10_000_000


def time_limit(runtime_min: int) -> int | None:
    return runtime_min if runtime_min < NO_TIME_LIMIT_MIN else None
