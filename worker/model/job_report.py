"""The large part of what a job reports. It is kept as an artifact, never in Redis."""

from worker.model.base import Frozen, LumiRanges


class JobReport(Frozen, frozen=True, kw_only=True):
    """What an attempt says of its work. The job wrote it, so trust none of it."""

    lumis: LumiRanges | None = None
    """The lumis that it finished; None if it does not say."""
