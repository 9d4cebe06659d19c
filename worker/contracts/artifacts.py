"""A task's files. Each is named by the hash of its content."""

import hashlib
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, TypeVar

from worker.errors import Fail, Retry
from worker.model import base
from worker.model.bulk import in_bulk
from worker.model.request import TASK_NAME

T = TypeVar("T")


class ArtifactStore(ABC):
    """Raises OSError when it cannot be reached."""

    def of(self, task: str) -> "Artifacts":
        if not TASK_NAME.fullmatch(task):
            raise Fail(f"{task!r} is not a task name.")
        return Artifacts(self, task)

    @abstractmethod
    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        """Store durably, and all at once."""

    @abstractmethod
    def open(self, task: str, ref: str) -> IO[bytes]: ...

    @abstractmethod
    def tasks(self) -> list[str]: ...

    @abstractmethod
    def last_write(self, task: str) -> float: ...

    @abstractmethod
    def delete(self, task: str) -> None: ...


class Artifacts:
    """One task's artifacts."""

    def __init__(self, store: ArtifactStore, task: str) -> None:
        self._store = store
        self._task = task

    def put(self, content: bytes) -> str:
        ref = hashlib.sha256(content).hexdigest()
        with _reaching_the_store():
            self._store.write(self._task, ref, BytesIO(content))
        return ref

    def put_file(self, path: Path) -> str:
        with path.open("rb") as content, _reaching_the_store():
            ref = hashlib.file_digest(content, "sha256").hexdigest()
            content.seek(0)
            self._store.write(self._task, ref, content)
        return ref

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
