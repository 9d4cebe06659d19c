"""The Celery bootstep that starts a worker's housekeeper, and restarts it when it exits."""

import os
import subprocess
import sys
from typing import Any

from celery import bootsteps


class KeepHousekeeper(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Timer", "celery.worker.components:Pool")

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: Any = None

    def start(self, parent: Any) -> None:
        self._keep_alive()
        self._timer = parent.timer.call_repeatedly(2, self._keep_alive)

    def _keep_alive(self) -> None:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", "worker.housekeeping", str(os.getpid())]
            # glibc would give each thread a heap of its own, and each would grow to what a poll needs.
            environment = {"MALLOC_ARENA_MAX": "1", **os.environ}
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)

    def stop(self, parent: Any) -> None:
        if self._timer:
            self._timer.cancel()
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                self._process.kill()

    terminate = stop
