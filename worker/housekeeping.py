"""The housekeeper's process: `python -m worker.housekeeping <the worker's process id>`."""

import faulthandler
import os
import signal
import sys
import threading
import time
from typing import Any

from redis import RedisError

from worker import logs
from worker.engine.housekeeper import Housekeeper
from worker.services import Services
from worker.settings.loading import load_settings
from worker.store import workers

TICK_S = 0.1
FROZEN_S = 120
"""The process exits after this long without a tick, as when some code hangs while it holds the GIL."""


def main(worker_pid: int) -> None:
    stopping = threading.Event()

    def stop(*_: Any) -> None:
        stopping.set()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    services = Services(load_settings(), in_worker=True)
    logs.configure(services.settings.log_level, keep=services.store.append_log)
    housekeeper = Housekeeper(services, workers.worker_id(worker_pid))
    armed = -float("inf")
    while os.getppid() == worker_pid and not stopping.is_set():
        if time.monotonic() > armed + FROZEN_S / 10:
            armed = time.monotonic()
            faulthandler.dump_traceback_later(FROZEN_S, exit=True)
        try:
            housekeeper.tick()
        except RedisError as error:
            housekeeper.log_redis_error(error)
            time.sleep(1)
        if housekeeper.too_many_hung:
            logs.get_logger().error("Too many recurring actions hang. Their process is replaced.")
            break
        time.sleep(TICK_S)
    try:
        housekeeper.release()
    finally:
        services.condor.close()
        os._exit(0)  # a recurring action may be cut off at any point


if __name__ == "__main__":
    main(int(sys.argv[1]))
