"""What a job asks of a queue, beyond memory, cores and run time."""

from worker.model.base import Frozen


class QueueNeeds(Frozen, frozen=True, kw_only=True):
    """Hashable, so that jobs with the same needs are matched once."""

    cpu_time: int = 86400
