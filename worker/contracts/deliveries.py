"""Deliveries: plugins that do something with the files of each job that has succeeded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from worker.contracts.hooks import Hook
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt
from worker.model.record import Record
from worker.model.request import TaskRequest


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
