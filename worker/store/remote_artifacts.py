"""An artifact store in an object store, at an fsspec URL such as s3://bucket/prefix."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from tempfile import NamedTemporaryFile
from typing import IO, Any

import fsspec

from worker.contracts.artifacts import ArtifactStore
from worker.errors import SettingsError, TaskWorkerError

IN_MEMORY_BYTES = 8 << 20
_S3 = ("s3://", "s3a://")
_DELETES_AT_ONCE = 8


def file_system(url: str, setting: str) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the URL's path in it."""
    options = {"config_kwargs": _plain_s3_requests()} if url.startswith(_S3) else {}
    try:
        system, root = fsspec.core.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=True, **options
        )
    except (ImportError, ValueError) as error:
        raise SettingsError(f"Settings: {setting} cannot be used: {error}") from None
    return system, root.rstrip("/")


def _plain_s3_requests() -> dict[str, str]:
    """Since 1.36, botocore adds checksums that older Ceph gateways reject. Its own variables still count."""
    options = ("request_checksum_calculation", "response_checksum_validation")
    return {option: "when_required" for option in options if f"AWS_{option.upper()}" not in os.environ}


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Each back end has errors of its own."""
    try:
        yield
    except (OSError, TaskWorkerError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class RemoteStore(ArtifactStore):
    """Credentials and the endpoint come from the library's own variables, such as AWS_ENDPOINT_URL."""

    def __init__(self, url: str) -> None:
        self._url = url

    @cached_property
    def _place(self) -> tuple[Any, str]:
        """Made at first use, since the client's threads would not survive a fork."""
        return file_system(self._url, "artifacts_url")

    @contextmanager
    def _reaching(self, *parts: str) -> Iterator[tuple[Any, str]]:
        system, root = self._place
        with as_os_errors():
            yield system, "/".join((root, *parts))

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
            if not self._url.startswith(_S3):
                system.rm(path, recursive=True)
                return
            # One by one, since botocore always puts the new checksum on a request to delete many.
            with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
                list(pool.map(system.rm_file, system.find(path)))
