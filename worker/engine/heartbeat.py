"""Has a worker's main process and each of its step processes tell Redis that they do their work."""

import os
import threading
import time
from contextlib import suppress
from typing import Any, ClassVar

from celery import bootsteps, signals
from celery.worker.state import active_requests
from redis import RedisError

from worker import clock
from worker.contracts.services import Services
from worker.engine.app import since_last_asked_s
from worker.engine.lease import Lease
from worker.store import heartbeats
from worker.store.workers import worker_id


class Heartbeat(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Timer", "celery.worker.components:Pool")
    services: ClassVar[Services]

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._worker = worker_id()
        self._interval_s = heartbeats.interval_s(self.services.settings)
        self._timer: Any = None
        signals.worker_process_init.connect(self._in_new_process, weak=False)

    def start(self, parent: Any) -> None:
        self._timer = parent.timer.call_repeatedly(self._interval_s, self._beat, (parent,))

    def stop(self, parent: Any) -> None:
        if self._timer:
            self._timer.cancel()
            with suppress(RedisError):
                heartbeats.leave(self.services.redis, self._worker)

    terminate = stop

    def _beat(self, parent: Any) -> None:
        """Runs in the loop that takes the messages, so it stops when that does."""
        consumer, asked = parent.consumer.task_consumer, 0.0
        if consumer and consumer.consuming_from(parent.app.conf.task_default_queue):
            asked = max(0, clock.now() - (0 if active_requests else since_last_asked_s(consumer.channel)))
        with suppress(RedisError):
            heartbeats.beat_main(self.services.redis, self._worker, asked, parent.pool.info["processes"])

    def _in_new_process(self, **_: Any) -> None:
        def keep_beating() -> None:
            while True:
                time.sleep(self._interval_s)
                with suppress(RedisError):
                    heartbeats.beat_process(self.services.redis, self._worker, os.getpid(), Lease.last_held)

        threading.Thread(target=keep_beating, daemon=True).start()
