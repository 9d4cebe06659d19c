"""An artifact store in an object store, at an fsspec URL such as s3://bucket/prefix."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from tempfile import NamedTemporaryFile
from typing import IO, Any
from uuid import uuid4

import fsspec

from worker import clock
from worker.contracts.storage import ArtifactStore
from worker.errors import SettingsError, TaskWorkerError

IN_MEMORY_BYTES = 8 << 20
_S3 = ("s3://", "s3a://")
# By default s3fs holds ten parts of 50 MB in memory. A read that it does not split goes straight to disk.
_S3_READS = {"default_block_size": IN_MEMORY_BYTES, "max_concurrency": 1}
_S3_WRITES = {"chunksize": IN_MEMORY_BYTES, "max_concurrency": 2}
_DELETES_AT_ONCE = 8
ABANDONED_S = 3600
"""An upload that began this long ago is deleted. If its writer lives, the write fails."""
_PARTIAL = ".partial-"
_NO_ROOM = re.compile("QuotaExceeded|InsufficientCapacity|StorageFull")
"""Matches the error codes with which Ceph and MinIO say that they are full."""


def file_system(url: str, setting: str) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the URL's path in it."""
    options = {"config_kwargs": _plain_s3_requests(), **_S3_READS} if url.startswith(_S3) else {}
    try:
        system, root = fsspec.core.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=True, **options
        )
    except (ImportError, ValueError) as error:
        raise SettingsError(f"Settings: {setting} cannot be used: {error}") from None
    return system, root.rstrip("/")


def _plain_s3_requests() -> dict[str, str]:
    """Leave out the checksums of botocore 1.36, which older Ceph rejects. AWS_* variables override this."""
    options = ("request_checksum_calculation", "response_checksum_validation")
    return {option: "when_required" for option in options if f"AWS_{option.upper()}" not in os.environ}


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn the errors of any fsspec back end into OSError."""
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
            with self._writing(task, ref) as (system, path):
                system.pipe_file(path, head)
            return
        with _local_copy(head, content) as copy, self._writing(task, ref) as (system, path):
            system.put_file(copy, path, **(_S3_WRITES if self._url.startswith(_S3) else {}))

    @contextmanager
    def _writing(self, task: str, ref: str) -> Iterator[tuple[Any, str]]:
        if self._url.startswith(_S3):  # an object appears whole or not at all
            with _quota_errors_as_edquot(), self._reaching(task, ref) as place:
                yield place
            return
        with self._reaching() as (system, root):
            partial = f"{root}/{_PARTIAL}{int(clock.now())}-{uuid4().hex}"
            system.makedirs(f"{root}/{task}", exist_ok=True)
            try:
                yield system, partial
                system.mv(partial, f"{root}/{task}/{ref}")
            except BaseException:
                with suppress(Exception):
                    system.rm_file(partial)
                raise

    def open(self, task: str, ref: str) -> IO[bytes]:
        with NamedTemporaryFile() as copy, self._reaching(task, ref) as (system, path):
            system.get_file(path, copy.name)
            return open(copy.name, "rb")

    def tasks(self) -> list[str]:
        return [name for name in self._top_level() if not name.startswith(_PARTIAL)]

    def _top_level(self) -> list[str]:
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

    def size(self, task: str) -> int:
        with self._reaching(task) as (system, path):
            return sum(file["size"] for file in system.find(path, detail=True).values())

    def remove_partial_files(self, *, everywhere: bool = False) -> None:
        cutoff = clock.now() - ABANDONED_S
        with self._reaching() as (system, root):
            if self._url.startswith(_S3):
                _abort_uploads(system, root, cutoff)
                return
            for name in self._top_level():
                if (begun := re.match(rf"{re.escape(_PARTIAL)}([0-9]+)-", name)) and int(begun[1]) < cutoff:
                    system.rm_file(f"{root}/{name}")


def _abort_uploads(system: Any, root: str, cutoff: float) -> None:
    """Abort unfinished multipart uploads, which take space but appear in no listing."""
    bucket, _, prefix = root.partition("/")
    with suppress(PermissionError):  # these two rights are granted apart from the others
        found = system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix and f"{prefix}/")
        for upload in found.get("Uploads", ()):
            ours = re.search(r"/[0-9a-f]{64}\Z", upload["Key"])
            if ours and upload["Initiated"].timestamp() < cutoff:
                which = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                system.call_s3("abort_multipart_upload", **which)


@contextmanager
def _local_copy(head: bytes, rest: IO[bytes]) -> Iterator[str]:
    with NamedTemporaryFile(buffering=0) as copy:
        try:
            with open(copy.name, "wb") as file:
                file.write(head)
                shutil.copyfileobj(rest, file)
        except OSError as error:  # without errno, or ENOSPC would mean that the store is full
            raise OSError(f"no copy can be made in this host's temporary folder: {error}") from error
        yield copy.name


@contextmanager
def _quota_errors_as_edquot() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reply = getattr(error.__cause__, "response", None) or {}
        code = reply.get("Error", {}).get("Code", "")
        if _NO_ROOM.search(code) or reply.get("ResponseMetadata", {}).get("HTTPStatusCode") == 507:
            raise OSError(errno.EDQUOT, code) from error
        raise
