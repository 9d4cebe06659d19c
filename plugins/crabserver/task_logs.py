"""Uploads tasks' logs, from a queue of their own, so that the cache's troubles hold up no status."""

import time
from io import BytesIO
from typing import Any

from plugins.crabserver.link import link_of
from plugins.crabserver.rest import Doubtful, Outage, Rejected
from worker.logs import get_logger
from worker.model.record import Record
from worker.services import Services

_DUE = "tw:crabserver:logs"
_CACHE_IS_DOWN = "tw:crabserver:down:cache"
_DOUBTFUL_PAUSE_S = 600

# A task that was queued anew during the upload has another score, and stays.
_REMOVE_IF_UNCHANGED = """
if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1])) == tonumber(ARGV[2]) then
    redis.call('ZREM', KEYS[1], ARGV[1])
end
"""


def full_log(services: Services, record: Record) -> bytes:
    """Ends with the warnings and the failure in full, which crabserver's row has no room for."""
    notes = [f"Warning: {warning}\n" for warning in record.warnings]
    notes += [f"Failure: {record.failure}\n"] if record.failure else []
    return "".join([services.store.log(record.name), *notes]).encode(errors="replace")


def queue_log(services: Services, name: str, *, urgent: bool) -> None:
    wait = 0 if urgent else services.settings.crabserver.log_interval_s
    services.redis.zadd(_DUE, {name: time.time() + wait}, nx=not urgent)


def upload_next_log(services: Services) -> bool:
    """Return whether it is worth going on."""
    redis: Any = services.redis
    due = redis.zrangebyscore(_DUE, "-inf", time.time(), start=0, num=1, withscores=True)
    if not due or redis.exists(_CACHE_IS_DOWN):
        return False
    name, score = due[0][0].decode(), due[0][1]
    try:
        if record := services.store.get(name):
            link_of(services).cache.upload(name, "twlog", BytesIO(full_log(services, record)))
    except Outage as error:
        get_logger().warning("Logs are delayed", error=str(error))
        redis.set(_CACHE_IS_DOWN, 1, px=int(services.settings.crabserver.report_retry_s * 1000) + 1)
        redis.zadd(_DUE, {name: time.time()})
        return False
    except Doubtful as error:
        get_logger().error("A log could not be uploaded", of=name, error=str(error))
        redis.zadd(_DUE, {name: time.time() + _DOUBTFUL_PAUSE_S})
        return True
    except Rejected as error:
        get_logger().error("crabserver will never take a log", of=name, error=str(error))
    redis.eval(_REMOVE_IF_UNCHANGED, 1, _DUE, name, repr(score))
    return True
