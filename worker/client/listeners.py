"""Waits until the listeners have got all events, before a local stack stops."""

import time
from collections.abc import Callable

from worker.contracts.registry import LISTENERS
from worker.services import Services
from worker.store.events import EventQueue

PATIENCE_S = 10


def await_listeners(services: Services, warn: Callable[[str], None]) -> None:
    listeners, queue = services.hooks(LISTENERS), EventQueue(services.redis)
    queue.enrol(listeners)
    give_up = time.monotonic() + PATIENCE_S
    while behind := [name for name, count in queue.owed().items() if count and name in listeners]:
        if time.monotonic() > give_up:
            return warn(f"Some events have not reached {', '.join(behind)}. The next start delivers them.")
        time.sleep(0.1)
