"""The stores as plugins see them: records, and files that are named by the hash of their content."""

import errno
import hashlib
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeVar

from worker.errors import Fail, Refuse, Retry, quoted
from worker.model import base
from worker.model.bulk import in_bulk
from worker.model.events import TaskEvent
from worker.model.jobs import Nodes, Plan, cut_down_plan
from worker.model.record import Record
from worker.model.request import TASK_NAME, TaskRequest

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
class DagSlot:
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
    dag_slot: DagSlot | None = None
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


T = TypeVar("T")


class StoreFull(Retry):
    """The artifact store has no room for a file. Nothing of the file is left in it."""


class Capacity(NamedTuple):
    free: int
    total: int


def is_lack_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class ArtifactStore(ABC):
    """Holds all tasks' artifacts. Raises OSError if it cannot be reached; with ENOSPC or EDQUOT if it is
    full."""

    on_full: Callable[[int], None] | None = None
    """Called with the size of each artifact that could not be stored for lack of space."""

    def of(self, task: str) -> "Artifacts":
        if not TASK_NAME.fullmatch(task):
            raise Fail(f"{task!r} is not a task name.")
        return Artifacts(self, task)

    @abstractmethod
    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        """Store an artifact durably. A reader sees either all of it or nothing."""

    def together(self) -> AbstractContextManager["ArtifactStore"]:
        """Give a store whose writes need be neither durable nor readable until the block has ended."""
        return nullcontext(self)

    @abstractmethod
    def open(self, task: str, ref: str) -> IO[bytes]: ...

    @abstractmethod
    def tasks(self) -> list[str]: ...

    @abstractmethod
    def last_write(self, task: str) -> float: ...

    @abstractmethod
    def delete(self, task: str) -> None: ...

    def size(self, task: str) -> int:
        """Return the bytes that a task's files take."""
        return 0

    def capacity(self) -> Capacity | None:
        """Return the free and total bytes; None if the store cannot tell."""
        return None

    def remove_partial_files(self, *, everywhere: bool = False) -> None:
        """Remove the partial files of writers that crashed. With `everywhere`, this may take long."""
        return


class Artifacts:
    """One task's files in the artifact store. `put` and `save` return a file's `ref`, its SHA-256."""

    def __init__(self, store: ArtifactStore, task: str) -> None:
        self._store = store
        self._task = task

    def put(self, content: bytes) -> str:
        ref = hashlib.sha256(content).hexdigest()
        with self._writing(len(content)):
            self._store.write(self._task, ref, BytesIO(content))
        return ref

    def put_file(self, path: Path) -> str:
        with path.open("rb") as content, _reaching_the_store():
            ref = hashlib.file_digest(content, "sha256").hexdigest()
            size = content.tell()
            content.seek(0)
            with self._writing(size):
                self._store.write(self._task, ref, content)
        return ref

    @contextmanager
    def together(self) -> Iterator["Artifacts"]:
        """For many small files, which are quicker to sync at once. Use no `ref` until the block has ended."""
        with ExitStack() as unsynced:
            yield Artifacts(unsynced.enter_context(self._store.together()), self._task)
            with self._writing(0):
                unsynced.close()

    @contextmanager
    def _writing(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_lack_of_room(error):
                raise Retry(f"The artifact store failed: {error}") from error
            if self._store.on_full:
                self._store.on_full(size)
            problem = f"it has no room for a file of {size / 2**20:.1f} MB ({error.strerror})"
            raise StoreFull(f"The artifact store is full: {problem}.") from error

    @contextmanager
    def open(self, ref: str) -> Iterator[IO[bytes]]:
        if not re.fullmatch("[0-9a-f]{64}", ref):
            raise Fail(f"{ref!r} does not name an artifact.")
        with _reaching_the_store(), self._store.open(self._task, ref) as content:
            yield content

    def get(self, ref: str) -> bytes:
        with self.open(ref) as content:
            return content.read()

    def get_file(self, ref: str, path: Path) -> None:
        with path.open("wb") as copy, self.open(ref) as content:
            shutil.copyfileobj(content, copy)

    def save(self, value: object) -> str:
        """Store a typed record as versioned JSON."""
        return self.put(base.dump(value))

    @in_bulk()
    def load(self, ref: str, kind: type[T]) -> T:
        return base.load(self.get(ref), kind)

    @in_bulk()
    def plan(self, ref: str, ids: Container[str]) -> Plan:
        """Load a plan with only these jobs."""
        return cut_down_plan(self.get(ref), ids)


@contextmanager
def _reaching_the_store() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Retry(f"The artifact store failed: {error}") from error
