"""What a worker does besides running links: checks its plugins, and keeps a housekeeper alive."""

import os
import subprocess
import sys
from typing import Any

from celery import bootsteps

from worker.contracts import registry
from worker.errors import SettingsError
from worker.services import Services


def check_plugins(services: Services) -> None:
    """Raise SettingsError unless all that the settings name, or that a task could ask for, can be used."""
    settings = services.settings
    chains = settings.chains
    wanted: list[tuple[registry.Kind[object], str]] = [
        *(
            (registry.ACTIONS, name)
            for name in (*chains.submit, *chains.resubmit, *chains.kill, *settings.retries)
        ),
        *((registry.RECURRING, name) for name in chains.recurring),
        (registry.PICKERS, settings.schedds.picker),
        (registry.SITE_CATALOGS, settings.sites.catalog),
        (registry.CREDENTIALS, settings.credentials.plugin),
    ]
    for kind, name in wanted:
        services.plugin(kind, name)
    for kind in (registry.SPLITTERS, registry.DATA_CATALOGS, registry.FORMATS, registry.FRONTENDS):
        for name in kind.entries():
            kind.load(name)
    if chains.submit[-1] != chains.resubmit[-1]:
        raise SettingsError(
            "Settings: chains.submit and chains.resubmit must end in the same action, which follows the jobs."
        )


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
            command = [sys.executable, "-P", "-m", "worker.engine.housekeeper", str(os.getpid())]
            # glibc would give each of its threads a heap, and each heap would grow to the size of a look.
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
