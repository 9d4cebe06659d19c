"""Deletes the records and artifacts of tasks that ended long ago, and of later ones when room runs out."""

from itertools import islice

from worker import clock
from worker.api import TASK_NAME, RecurringAction, Retry, Services, Settings, get_logger
from worker.engine.purging import Purger
from worker.model.base import DAY
from worker.store.bookkeeping import Bookkeeping

BATCH = 1000


class Expire(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def run(self, services: Services, subject: str) -> None:
        purger, keep_days = Purger(services), services.settings.engine.keep_days
        # Redis first, so that it gets its room also while the artifact store is down.
        for record in islice(purger.ended(keep_days), BATCH):
            if purger.delete_record(record):
                get_logger().info("Deleted an expired task.", expired=record.name)
        purger.make_room_in_redis()
        try:
            purger.delete_files()
            daily = Bookkeeping(services.redis).claim_orphan_search()
            if daily:
                _delete_orphans(services, clock.now() - max(keep_days, 1) * DAY)
            try:
                services.artifacts.remove_partial_files(everywhere=daily)
            finally:
                purger.make_room_in_store()
        except OSError as error:
            raise Retry(f"The artifact store failed: {error}") from error


def _delete_orphans(services: Services, cutoff: float) -> None:
    """Artifacts are stored before their record, so a crash can leave them behind."""
    for name in set(services.artifacts.tasks()) - set(services.store.names()):
        # The colon is in every task's name, and spares other folders that somebody keeps in the store.
        if TASK_NAME.fullmatch(name) and ":" in name and services.artifacts.last_write(name) < cutoff:
            services.artifacts.delete(name)
