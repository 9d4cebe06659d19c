"""The worker's app, except that the request "stumbles" meets one passing error, and is retried."""

from plugins.crabserver.frontend import Crabserver
from worker.celery import app, services
from worker.errors import Retry

__all__ = ["app"]

_receive = Crabserver.receive


def _stumble_once(self, record, request_id):
    if request_id == "stumbles" and services.redis.set("test:stumbled", 1, nx=True):
        raise Retry("A passing error.")
    return _receive(self, record, request_id)


Crabserver.receive = _stumble_once
