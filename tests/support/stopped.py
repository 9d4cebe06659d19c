"""Ways in which a worker stops working while its processes live on. Each lasts for a `with` block."""

from contextlib import contextmanager, suppress

import psutil

from tests.support.waiting import eventually
from worker.store.workers import worker_id


def name_of(worker):
    return worker_id(worker.process.pid)


@contextmanager
def frozen(worker, *parts):
    """The parts are among main, steps and housekeeper."""
    main = psutil.Process(worker.process.pid)
    processes = [main] * ("main" in parts)
    for child in main.children():
        if ("housekeeper" if "worker.housekeeping" in child.cmdline() else "steps") in parts:
            processes.append(child)
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def consumer_cancelled(service, worker):
    """As `celery control cancel_consumer celery` does, or the button in Flower's page of the worker."""
    control = service.services.dispatcher.app.control
    only_it = {"destination": [f"w{worker.log.suffixes[0][1:]}@test"], "reply": True, "timeout": 5}
    eventually(lambda: control.cancel_consumer("celery", **only_it), "the worker's reply")
    try:
        yield
    finally:
        eventually(lambda: control.add_consumer("celery", **only_it), "the worker's reply")
