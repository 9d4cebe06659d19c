"""Deletes the records and artifacts of tasks that ended long ago, and measures the free space."""

from itertools import islice

from worker.api import RecurringAction, Retry, Services, Settings, get_logger
from worker.engine.each_task import only_this_task
from worker.engine.purging import Purger
from worker.model.base import DAY
from worker.store import keys

EXPIRED_PER_RUN = 1000


class Expire(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def run(self, services: Services, subject: str) -> None:
        cleanup, keep_days = Purger(services), services.settings.engine.keep_days
        # Delete from Redis first, so that its memory is freed even while the artifact store is down.
        why = f"it had expired, {keep_days:g} days after its last change"
        for chain in islice(cleanup.ended(keep_days), EXPIRED_PER_RUN):
            with only_this_task(services, chain[0].name, "It has expired, and was not deleted"):
                for name in cleanup.delete(chain, why):
                    get_logger().info("Deleted an expired task.", expired=name)
        cleanup.make_room_in_redis()
        try:
            try:
                daily = bool(services.redis.set(keys.ORPHANS_SOUGHT, 1, nx=True, ex=DAY))
                if daily:
                    cleanup.discard_orphans(max(keep_days, 1))
                cleanup.delete_files()
                services.artifacts.remove_partial_files(everywhere=daily)
            finally:
                cleanup.make_room_in_store()
        except OSError as error:
            raise Retry(f"The artifact store failed: {error}") from error
