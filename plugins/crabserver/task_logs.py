"""Uploads tasks' logs. They have a queue of their own, so that an outage of the cache delays no status."""

from io import BytesIO

from plugins.crabserver.link import clients_of
from plugins.crabserver.rest import Outage, Rejected, UnclearServerError
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import LOGS, Store
from plugins.crabserver.web_folder import full_log
from worker.api import Services, get_logger, only_this_task

_AFTER_AN_UNCLEAR_ERROR_S = 600


def queue_log(services: Services, name: str, *, urgent: bool) -> None:
    wait = 0 if urgent else services.settings.of(CrabserverSettings).log_interval_s
    Store(services).queue_log(name, wait, unless_queued=not urgent)


def upload_next_log(services: Services) -> bool:
    """Upload one log that is due. Return false if none is due, or the cache is down."""
    own_store = Store(services)
    due = own_store.next_log()
    if not due or own_store.cache_is_down.is_set():
        return False
    name, since = due
    with only_this_task(services, name, "Its log was not uploaded", queue=LOGS):
        return _upload(services, name, since)
    return True


def _upload(services: Services, name: str, since: float) -> bool:
    own_store = Store(services)
    try:
        if record := services.store.get(name):
            clients_of(services).cache.upload(name, "twlog", BytesIO(full_log(services, record)))
    except Outage as error:
        get_logger().warning("Logs are delayed", error=str(error))
        own_store.cache_is_down.set()
        own_store.queue_log(name, 0)
        return False
    except UnclearServerError as error:
        get_logger().error("A log could not be uploaded", of=name, error=str(error))
        own_store.queue_log(name, _AFTER_AN_UNCLEAR_ERROR_S)
        return True
    except Rejected as error:
        get_logger().error("crabserver will never take a log", of=name, error=str(error))
    own_store.settle_log(name, since)
    return True
