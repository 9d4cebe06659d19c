"""Free space in Redis and in the artifact store, and Redis's replicas."""

from typing import Annotated, Literal

import msgspec

from worker.settings.base import NonNegative, Section


class StorageSettings(Section, frozen=True):
    """Free space in Redis and in the artifact store, and Redis's replicas."""

    redis_reserve_percent: Annotated[float, msgspec.Meta(ge=0, le=45)] = 10
    """New work is refused while less than this share of Redis's `maxmemory` is free. The memory that
    unfinished jobs are expected to take counts as used."""
    artifacts_reserve_mb: NonNegative = 1000
    """New work is refused while the artifact store has less than this free, or a tenth of its file system if
    that is less."""
    min_keep_days: NonNegative | None = None
    """Lets tasks be deleted before they expire, even if nobody has fetched their outputs. While less than
    twice a reserve is free, tasks that ended more than this many days ago are deleted, oldest first. By
    default none is."""
    without_replica: Literal["continue", "stop"] = "continue"
    """What happens while Redis's master has no replica: the service goes on, or it takes no request and
    starts no DAG until one is back."""
    replica_wait_s: Annotated[float, msgspec.Meta(ge=0.01, le=10)] = 5
    """How long a write on which a guarantee rests waits for a replica to confirm it."""
