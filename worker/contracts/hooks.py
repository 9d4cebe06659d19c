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
        """Whether it is used under the present settings."""
        return True


class JobShaper(Hook):
    """Changes jobs' resources, attributes or sites. Override the methods that you need.

    Each is called once for all jobs that ask for the same resources.
    """

    def resources(self, request: TaskRequest, asked: Resources) -> Resources:
        """Return the resources for new jobs. They are cut to the limits, and later rounds start from them."""
        return asked

    def attributes(self, request: TaskRequest, asked: Resources) -> Mapping[str, Value]:
        """Return attributes for the jobs' ads, in every round. They replace the user's own."""
        return {}

    def banned_sites(self, request: TaskRequest, asked: Resources) -> Iterable[str]:
        """Return sites, or patterns with *, that the jobs must not use. No whitelist lifts this."""
        return ()


class Listener(Hook, ABC):
    """Is told of tasks' events. It runs outside their steps, so it cannot delay a task."""

    @abstractmethod
    def hear(self, event: TaskEvent) -> None:
        """Handle an event. It is sent again after any exception, and may be sent again after a crash."""


@contextmanager
def naming_plugin(name: str) -> Iterator[None]:
    """Turn an unexpected error in a hook into a Retry that names the hook, not the action that called it."""
    try:
        yield
    except TaskWorkerError:
        raise
    except Exception as error:
        get_logger().exception("Unexpected error", plugin=name)
        raise Retry(f"The plugin {name} failed: {type(error).__name__}: {error}") from None
