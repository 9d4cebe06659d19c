"""The housekeeper's process: `python -m worker.housekeeping <the worker's process id>`."""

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


def main(worker_pid: int) -> None:
    stopping = threading.Event()

    def stop(*_: Any) -> None:
        stopping.set()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    services = Services(load_settings(), in_worker=True)
    logs.configure(services.settings.log_level, keep=services.store.append_log)
    housekeeper = Housekeeper(services, workers.worker_id(worker_pid))
    while os.getppid() == worker_pid and not stopping.is_set():
        try:
            housekeeper.tick()
        except RedisError:
            logs.get_logger().warning("Redis is away")
            time.sleep(1)
        time.sleep(TICK_S)
    try:
        housekeeper.release()
    finally:
        services.condor.close()
        os._exit(0)  # runs in progress are safe to cut


if __name__ == "__main__":
    main(int(sys.argv[1]))
