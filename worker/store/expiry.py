"""When a task is deleted. A task and its recoveries go together, since their outputs are one result."""

import math
from collections.abc import Sequence

from worker.contracts.services import Services
from worker.contracts.store import Unreadable
from worker.model.base import DAY
from worker.model.record import Record
from worker.store import keys
from worker.store.published import workers_settings
from worker.store.recoveries import with_recoveries


def last_change(chain: Sequence[Record]) -> float:
    """Return when the last of these tasks changed; infinity until all have ended and have their files."""
    return max(keys.indexes(record).get((keys.ENDED, record.name), math.inf) for record in chain)


def outputs_expire(services: Services, record: Record) -> float | None:
    """Return when the workers will delete a task with its outputs; None while no date is set."""
    if not record.ended:
        return None
    try:
        changed = last_change(with_recoveries(services.store, record))
    except Unreadable:
        return None
    keep_days = workers_settings(services.redis, services.settings).engine.keep_days
    return changed + keep_days * DAY if math.isfinite(changed + keep_days) else None
