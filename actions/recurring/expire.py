"""Deletes the records and artifacts of tasks that ended long ago, and measures the room that is left."""

from itertools import islice

from worker.api import RecurringAction, Retry, Services, Settings, get_logger
from worker.engine.each_task import only_this_task
from worker.engine.purging import Purger
from worker.model.base import DAY
from worker.store import keys

BATCH = 1000


class Expire(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def run(self, services: Services, subject: str) -> None:
        purger, keep_days = Purger(services), services.settings.engine.keep_days
        # Redis first, so that it gets its room also while the artifact store is down.
        why = f"it had expired, {keep_days:g} days after its last change"
        for chain in islice(purger.ended(keep_days), BATCH):
            with only_this_task(services, chain[0].name, "It has expired, and was not deleted"):
                for name in purger.delete(chain, why):
                    get_logger().info("Deleted an expired task.", expired=name)
        purger.make_room_in_redis()
        try:
            try:
                daily = bool(services.redis.set(keys.ORPHANS_SOUGHT, 1, nx=True, ex=DAY))
                if daily:
                    purger.discard_orphans(max(keep_days, 1))
                purger.delete_files()
                services.artifacts.remove_partial_files(everywhere=daily)
            finally:
                purger.make_room_in_store()
        except OSError as error:
            raise Retry(f"The artifact store failed: {error}") from error
