"""An artifact store in an object store, at an fsspec URL such as s3://bucket/prefix."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from tempfile import NamedTemporaryFile
from typing import IO, Any

import fsspec

from worker.errors import SettingsError
from worker.store.artifacts import ArtifactStore

IN_MEMORY_BYTES = 8 << 20


class RemoteStore(ArtifactStore):
    """Credentials and the endpoint come from the library's own variables, such as AWS_ENDPOINT_URL."""

    def __init__(self, url: str) -> None:
        self._url = url

    @cached_property
    def _place(self) -> tuple[Any, str]:
        """Made at first use, since the client's threads would not survive a fork."""
        try:
            system, root = fsspec.core.url_to_fs(
                self._url, use_listings_cache=False, skip_instance_cache=True
            )
        except (ImportError, ValueError) as error:
            raise SettingsError(f"Settings: artifacts_url cannot be used: {error}") from None
        return system, root.rstrip("/")

    @contextmanager
    def _reaching(self, *parts: str) -> Iterator[tuple[Any, str]]:
        system, root = self._place
        try:
            yield system, "/".join((root, *parts))
        except OSError:
            raise
        except Exception as error:  # each back end has errors of its own
            raise OSError(f"{type(error).__name__}: {error}") from error

    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        # Not through a remote file object: closing one after an error would publish the part that it has.
        head = content.read(IN_MEMORY_BYTES)
        if len(head) < IN_MEMORY_BYTES:
            with self._reaching(task, ref) as (system, path):
                system.pipe_file(path, head)
            return
        with NamedTemporaryFile() as copy:
            copy.write(head)
            shutil.copyfileobj(content, copy)
            copy.flush()
            with self._reaching(task, ref) as (system, path):
                system.put_file(copy.name, path)

    def open(self, task: str, ref: str) -> IO[bytes]:
        with NamedTemporaryFile() as copy, self._reaching(task, ref) as (system, path):
            system.get_file(path, copy.name)
            return open(copy.name, "rb")

    def tasks(self) -> list[str]:
        with self._reaching() as (system, path), suppress(FileNotFoundError):
            return [name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)]
        return []

    def last_write(self, task: str) -> float:
        with self._reaching(task) as (system, path):
            return max((system.modified(file).timestamp() for file in system.find(path)), default=0)

    def delete(self, task: str) -> None:
        with self._reaching(task) as (system, path), suppress(FileNotFoundError):
            system.rm(path, recursive=True)
