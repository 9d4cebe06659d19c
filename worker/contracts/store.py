"""The store of task records, as plugins see it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from worker.errors import Fail, Refuse, quoted
from worker.model.events import TaskEvent
from worker.model.jobs import Nodes
from worker.model.record import Record
from worker.model.request import TaskRequest

RedisCommand = tuple[str | bytes | float, ...]


class NoRoom(Exception):
    """The write claimed a DAG slot at a schedd, and none is free."""


class UnknownTask(Refuse):
    def __init__(self, name: str, deletion: object = None) -> None:
        """`deletion` says when and why the task was deleted."""
        more = deletion or "`taskworker list` shows the names."
        super().__init__(f"There is no task named {quoted(name)}. {more}", "unknown_task")
        self.deletion = deletion and str(deletion)


class Unreadable(Fail):
    """What is stored of a task is damaged, or a newer release wrote it."""

    def __init__(self, name: str, part: str, problem: object) -> None:
        super().__init__(f"The {part} of task {name} cannot be read: {problem}")


@dataclass(frozen=True)
class SeatClaim:
    """Makes a write succeed only if the task gets a DAG slot at a schedd."""

    schedd: str
    limit: int
    from_queue: bool = False
    """Whether the task has queued for the slot. If not, the claim fails while other tasks queue there."""


@dataclass(frozen=True)
class Write:
    record: Record
    nodes: Mapping[int, Nodes] = field(default_factory=dict)
    """All the jobs of some rounds."""
    request: TaskRequest | None = None
    log: Sequence[str] = ()
    seat: SeatClaim | None = None
    also: Sequence[RedisCommand] = ()
    """Further Redis commands for the same transaction, so that they cost no extra write to disk."""
    jobs: Mapping[int, Nodes] = field(default_factory=dict)
    """Single jobs that have changed, by round."""
    corrects: bool = False
    """Whether the stored record is older than what the schedds show. Then any change of status is allowed."""


class TaskStore(Protocol):
    """Every task's record, request, jobs and log."""

    def get(self, name: str) -> Record | None:
        """Return None for a task that is not known."""

    def exists(self, name: str) -> bool:
        """Whether the task has a record, even one that cannot be read."""

    def require(self, name: str) -> Record: ...
    def get_many(self, names: Iterable[str]) -> list[Record]:
        """Return the records of these tasks, without those that are unknown or cannot be read."""

    def unreadable(self) -> dict[str, str]:
        """Return the tasks whose stored data was found unreadable, with the reason."""

    def request(self, name: str) -> TaskRequest:
        """Return the task as it was accepted."""

    def nodes(self, name: str, numbers: Sequence[int]) -> dict[int, Nodes]: ...
    def jobs(self, name: str, number: int, ids: Collection[str]) -> Nodes:
        """Return those of these jobs that are in a round."""

    def snapshot(self, name: str) -> tuple[Record, dict[int, Nodes]]:
        """Return a record with the jobs of all its rounds, for `job_histories`."""

    def names(self, *, user: str | None = None, status: str | None = None, limit: int = 0) -> list[str]:
        """Return names, newest first; all of them if `limit` is 0."""

    def log(self, name: str) -> str:
        """Return the task's own log."""

    def append_log(self, name: str, lines: Sequence[str]) -> None: ...
    def create(self, write: Write) -> Record | None: ...
    def update(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record:
        """Apply `change` to the newest record until the write goes through."""

    def confirm(self) -> None:
        """Return once a replica of Redis, if it has one, holds all that has been written."""

    def delete(self, record: Record, also: Sequence[RedisCommand] = ()) -> bool: ...
    def announce(self, events: Sequence[TaskEvent]) -> None: ...
    def up_to(self, index: str, score: float, limit: int) -> list[str]: ...
    def put_off(self, name: str, queue: str) -> None: ...
    def sizes(self, indexes: Sequence[str]) -> list[int]: ...
    def watched(self, schedd: str) -> list[str]: ...
    def held_up(self) -> list[Record]:
        """Return the tasks that wait for something other than their jobs."""

    def watched_schedds(self) -> list[str]: ...
    def outbox(self, limit: int) -> list[str]: ...
    def settle(self, name: str, revision: int) -> bool: ...
    def postpone(self, name: str, until: float) -> None: ...
