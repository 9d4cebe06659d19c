"""What can be asked of a task, as plugins see it."""

from collections.abc import Callable
from typing import Protocol

from worker.contracts.store import Write
from worker.errors import Refuse
from worker.model.record import Change, Record
from worker.model.request import ResubmitRequest, TaskRequest
from worker.model.states import Command


class NameTaken(Refuse):
    """A task of that name exists already. A front end can recognise a repeated request by this."""

    def __init__(self, name: str) -> None:
        super().__init__(f"A task named {name} already exists.", "name_taken")


class FolderTaken(Refuse):
    """The task's folder at the storage site holds another task's outputs. A later time stamp avoids that."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            f"Another task has its outputs in {folder}, and this one could replace them. "
            "Submit it again, or choose another outputDatasetTag.",
            "folder_taken",
        )


class Commands(Protocol):
    """What users and front ends can ask for. Each is one durable write, or raises Refuse.

    `also` is applied to the record in the same write.
    """

    def submit(self, request: TaskRequest, also: Change = ...) -> Record:
        """Accept a task, or raise NameTaken. Its artifacts must be in `services.artifacts` already.

        It is also refused if its folder at a storage site would overlap with another task's.
        """

    def refuse(self, name: str, user: str, origin: str, reason: str, also: Change = ...) -> Record:
        """Store a refused task with the reason, so that its user can look it up."""

    def resubmit(self, name: str, wish: ResubmitRequest, also: Change = ...) -> Record:
        """Run failed jobs again."""

    def kill(self, name: str, also: Change = ...) -> Record:
        """Stop a task, in whatever state."""

    def kill_unknown(self, request: TaskRequest, also: Change = ...) -> Record:
        """Stop a task that has no record here, such as one that another TaskWorker submitted."""

    def proceed(self, name: str, also: Change = ...) -> Record:
        """Continue a dry run."""

    def restart(self, name: str, also: Change = ...) -> Record:
        """Try a failed submission again from the start."""

    def abandon(self, name: str, schedd: str) -> Record: ...


class Dispatcher(Protocol):
    """Sends the message for the step that a record says is due."""

    in_worker: bool

    def links(self, command: Command, request: TaskRequest) -> tuple[str, ...]: ...
    def publish(self, record: Record) -> None: ...
    def update_and_wake(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record: ...
    def backlog(self) -> int: ...
