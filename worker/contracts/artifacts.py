"""A task's files. Each is named by the hash of its content."""

import errno
import hashlib
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from worker.errors import Fail, Retry
from worker.model import base
from worker.model.bulk import in_bulk
from worker.model.request import TASK_NAME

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
        with _reaching_the_store():
            self._write(ref, BytesIO(content), len(content))
        return ref

    def put_file(self, path: Path) -> str:
        with path.open("rb") as content, _reaching_the_store():
            ref = hashlib.file_digest(content, "sha256").hexdigest()
            size = content.tell()
            content.seek(0)
            self._write(ref, content, size)
        return ref

    def _write(self, ref: str, content: IO[bytes], size: int) -> None:
        try:
            self._store.write(self._task, ref, content)
        except OSError as error:
            if not is_lack_of_room(error):
                raise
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


@contextmanager
def _reaching_the_store() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Retry(f"The artifact store failed: {error}") from error
