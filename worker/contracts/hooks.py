"""Hooks: plugins that take part in every task as soon as they are installed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from worker.contracts.base import Plugin
from worker.errors import Retry, TaskWorkerError
from worker.logs import get_logger
from worker.model.ads import Value
from worker.model.events import TaskEvent
from worker.model.jobs import Resources
from worker.model.request import TaskRequest


class Hook(Plugin):
    def in_use(self) -> bool:
        """Whether these settings have any use for it."""
        return True


class JobShaper(Hook):
    """Shapes jobs. Override what you need. Each method is called once for all jobs that ask alike."""

    def resources(self, request: TaskRequest, asked: Resources) -> Resources:
        """Return what new jobs get. It is cut to the limits, and their later rounds build on it."""
        return asked

    def attributes(self, request: TaskRequest, asked: Resources) -> Mapping[str, Value]:
        """Return attributes for the jobs' ads, in every round. They replace the user's own."""
        return {}

    def banned_sites(self, request: TaskRequest, asked: Resources) -> Iterable[str]:
        """Return sites, or patterns with *, that the jobs must not use. No whitelist lifts this."""
        return ()


class Listener(Hook, ABC):
    """Hears of events, apart from the task's own steps."""

    @abstractmethod
    def hear(self, event: TaskEvent) -> None:
        """Return when it is dealt with. After any exception it comes again, and after a crash it may."""


@contextmanager
def naming_plugin(name: str) -> Iterator[None]:
    """A hook runs inside some action, which would otherwise get the blame for its bug."""
    try:
        yield
    except TaskWorkerError:
        raise
    except Exception as error:
        get_logger().exception("Unexpected error", plugin=name)
        raise Retry(f"The plugin {name} failed: {type(error).__name__}: {error}") from None
