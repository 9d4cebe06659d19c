"""Uploads tasks' logs, from a queue of their own, so that the cache's troubles hold up no status."""

from io import BytesIO

from plugins.crabserver.link import clients_of
from plugins.crabserver.rest import Doubtful, Outage, Rejected
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import LOGS, Store
from worker.api import Record, Services, get_logger, only_this_task

_DOUBTFUL_PAUSE_S = 600


def full_log(services: Services, record: Record) -> bytes:
    """Ends with the warnings and the failure in full, which crabserver's row has no room for."""
    notes = [f"Warning: {warning}\n" for warning in record.warnings]
    notes += [f"Failure: {record.failure}\n"] if record.failure else []
    return "".join([services.store.log(record.name), *notes]).encode(errors="replace")


def queue_log(services: Services, name: str, *, urgent: bool) -> None:
    wait = 0 if urgent else services.settings.of(CrabserverSettings).log_interval_s
    Store(services).queue_log(name, wait, unless_queued=not urgent)


def upload_next_log(services: Services) -> bool:
    """Return whether it is worth going on."""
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
    except Doubtful as error:
        get_logger().error("A log could not be uploaded", of=name, error=str(error))
        own_store.queue_log(name, _DOUBTFUL_PAUSE_S)
        return True
    except Rejected as error:
        get_logger().error("crabserver will never take a log", of=name, error=str(error))
    own_store.settle_log(name, since)
    return True
