"""Job shapers, listeners and deliveries: the plugins that are used as soon as they are installed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from worker.contracts.base import Plugin
from worker.errors import Retry, TaskWorkerError
from worker.model.ads import Value
from worker.model.events import TaskEvent
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt, Resources
from worker.model.record import Record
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
        from worker.logs import get_logger  # slow to import, which `status` would feel

        get_logger().exception("Unexpected error", plugin=name)
        raise Retry(f"The plugin {name} failed: {type(error).__name__}: {error}") from None


@dataclass(frozen=True)
class Succeeded:
    """A job whose attempt has exited with 0, and whose result is in the artifact store."""

    id: str
    round: int
    attempt: Attempt
    report: JobReport


@dataclass(frozen=True)
class Pending:
    """The job's delivery is under way. Users read the note."""

    note: str
    seconds: float = 60
    """When to ask again."""
    failing: bool = False
    """The files are not just slow. If that goes for many jobs in a row, their task starts no more."""


@dataclass(frozen=True)
class Lost:
    """The job's files will never arrive. It is shown as failed, and its user may resubmit it."""

    reason: str


class Delivery(Hook, ABC):
    """Does something with the files of each job that has succeeded, such as registering them.

    The job is `transferring` until every delivery that applies is done with it, and its task does not end
    before that.
    """

    order: ClassVar[int] = 50
    """Deliveries get a job one after the other, lowest order first."""
    moves_files: ClassVar[bool] = False
    """Whether it takes files from temporary storage to their destination. A task that needs this is refused
    unless such a delivery applies."""

    @abstractmethod
    def applies(self, request: TaskRequest) -> bool:
        """Whether the task needs this delivery. It is asked when a round's DAG is built."""

    @abstractmethod
    def deliver(
        self, record: Record, request: TaskRequest, jobs: Sequence[Succeeded]
    ) -> Mapping[str, Pending | Lost]:
        """Deliver the jobs' files. Return, by id, the jobs that are pending or lost; the others are done.

        After an exception or a crash, it is called again with all these jobs.
        """
