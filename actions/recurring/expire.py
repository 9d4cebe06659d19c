"""Deletes the records and artifacts of tasks that ended long ago."""

import time

from worker.api import TASK_NAME, RecurringAction, Retry, Services, Settings, get_logger
from worker.model.base import DAY
from worker.store import keys
from worker.store.bookkeeping import Bookkeeping

BATCH = 1000


class Expire(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def run(self, services: Services, subject: str) -> None:
        cutoff = time.time() - services.settings.engine.keep_days * DAY
        try:
            for record in services.store.get_many(services.store.up_to(keys.ENDED, cutoff, BATCH)):
                if record.ended and record.updated <= cutoff and services.store.delete(record):
                    services.artifacts.delete(record.name)
                    get_logger().info("Deleted an expired task.", expired=record.name)
            if Bookkeeping(services.redis).claim_orphan_search():
                _delete_orphans(services, min(cutoff, time.time() - DAY))
        except OSError as error:
            raise Retry(f"The artifact store failed: {error}") from error


def _delete_orphans(services: Services, cutoff: float) -> None:
    """Artifacts are stored before their record and deleted after it, so a crash can leave them behind."""
    for name in set(services.artifacts.tasks()) - set(services.store.names()):
        # The colon is in every task's name, and spares other folders that somebody keeps in the store.
        if TASK_NAME.fullmatch(name) and ":" in name and services.artifacts.last_write(name) < cutoff:
            services.artifacts.delete(name)
