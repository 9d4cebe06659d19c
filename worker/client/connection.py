"""How a client reaches its service, and sees to it that a worker takes what it has asked for."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Self

from redis import ConnectionError as RedisAway

from worker.client.following import POLL_S
from worker.errors import printable
from worker.health import Kind, Level, Problem, health
from worker.services import Services
from worker.settings import Settings
from worker.settings.existing_pool import last_pool, remember_pool
from worker.settings.loading import load_settings

if TYPE_CHECKING:
    from worker.stack.background import Background

OUT_OF_DATE = "Tasks do not move on, and their states may be out of date."
HAND_OVER_S = 120


def print_warning(text: str) -> None:
    print(f"Warning: {printable(text)}", file=sys.stderr)


class Connection:
    """For an existing pool it starts Redis and the worker. It warns if the service does not move."""

    def __init__(self, settings: Settings | None = None, warn: Callable[[str], None] = print_warning) -> None:
        self._settings = settings or load_settings()
        self._background: Background | None = None
        if self._settings.runs_in_background:
            from worker.stack import background

            self._background = background.Background(self._settings)
        self.owns_stack = False
        self.warn = warn
        self.each_poll: Callable[[], None] = lambda: None
        self._warned_of: Kind | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_services()
        if self._background:
            self._background.close()
            vars(self).pop("services", None)

    @cached_property
    def services(self) -> Services:
        if not self._background:
            return Services(self._settings)
        self._background.start()
        return Services(self._background.settings)

    def _close_services(self) -> None:
        if "services" in vars(self) and "condor" in vars(self.services):
            self.services.condor.close()

    def _catch_up(self) -> None:
        """For an existing pool, start Redis and the worker if they are not running."""
        if self._background:
            self._background.catch_up()
            self._use(self._background.settings)

    def _use(self, settings: Settings) -> None:
        if self.services.settings != settings:
            self._close_services()
            self.services = Services(settings)

    def settings_for_jobs(self) -> Settings:
        """Return the settings with which new jobs are sent. For an existing pool, first find the schedd."""
        if self._background:
            self._background.prepare_for_jobs()
            self._use(self._background.settings)
        return self.services.settings

    def hand_over(self, *tasks: str) -> None:
        """For an existing pool, wait until the worker has done what it can for these tasks.

        A login node may end the worker when the user logs out. Then only what is at the schedd goes on.
        """
        if not self._background:
            return
        from worker.stack.supervisor import needs_worker_now

        behind = []
        for name in tasks:
            give_up = time.monotonic() + HAND_OVER_S
            while True:
                self._background.start()
                with suppress(RedisAway):
                    record = self.services.store.require(name)
                    if not needs_worker_now(record) or time.monotonic() > give_up:
                        break
                self._catch_up()
                time.sleep(POLL_S)
            if not record.kill and (record.unsent_round or not record.rounds):
                behind.append(record)
        for record in behind[:1]:
            why = record.failure or record.note or "The worker is still preparing it."
            others = f" {len(behind) - 1} more task(s) are not at a schedd either." * bool(behind[1:])
            self.warn(f"{record.name} is {record.status}, and not at a schedd. {why}{others}")

    def has_workers(self) -> bool:
        """Whether any worker is alive. If tasks do not move or cannot start, warn, once for each cause."""
        self._catch_up()
        judged = health(self.services, quick=True)
        if self._background:  # its worker stops when no task is live, and commands try its schedd themselves
            self._warn_of(judged.worst(Level.NO_MOVE) if judged.workers else None)
            return True
        self._warn_of(judged.worst(Level.NO_START))
        return bool(judged.workers)

    def _warn_of(self, problem: Problem | None) -> None:
        before, self._warned_of = self._warned_of, problem.kind if problem else None
        if not problem or problem.kind is before:
            return
        settings = self.services.settings
        if self._background:
            remedy = "After `taskworker down`, the next command starts it anew."
        elif (settings.home_path / "redis").exists():
            remedy = "`taskworker up` starts one." if problem.kind is Kind.NO_WORKER else problem.remedy
        else:
            remedy = f"Contact {settings.contact}."
        effect = f" {OUT_OF_DATE}" * (problem.level is Level.NO_MOVE)
        self.warn(f"{problem.text}{effect} {remedy}")

    def _remember_pool(self) -> None:
        """Only the pools of this home count, and not a site's service."""
        home, pool = self._settings.whole_home, self._settings.pool
        if (self._background or self._settings.sites.local_pool) and last_pool(home) != pool:
            remember_pool(home, pool)
            if (home / "redis").exists():
                other = "private" if self._background else "existing"
                self.warn(f"Commands now use the {pool} pool, unless they have `--pool {other}`.")
