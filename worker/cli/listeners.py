"""Lets the listeners hear of a task's end before the stack that ran it stops."""

import time

from worker.cli.common import note
from worker.contracts.registry import LISTENERS
from worker.services import Services
from worker.store.events import EventQueue

PATIENCE_S = 10


def await_listeners(services: Services) -> None:
    listeners, queue = services.hooks(LISTENERS), EventQueue(services.redis)
    queue.enrol(listeners)
    give_up = time.monotonic() + PATIENCE_S
    while behind := [name for name, count in queue.owed().items() if count and name in listeners]:
        if time.monotonic() > give_up:
            return note(
                f"Warning: {', '.join(behind)} has yet to hear of some events, and will at the next start."
            )
        time.sleep(0.1)
