"""Packs the files that a user sends along with a task."""

import gzip
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from worker.errors import Refuse
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.reading import MB
from worker.store.artifacts import Artifacts

SANDBOX = "sandbox"
"""The key in `record.artifacts` of a sandbox that was fetched from a front end."""


def sandbox_of(request: TaskRequest, record: Record) -> str | None:
    return record.artifacts.get(SANDBOX, request.sandbox)


class _Capped:
    """Stops the packing as soon as the limit is passed."""

    def __init__(self, file: IO[bytes], limit_mb: int) -> None:
        self._file = file
        self._limit_mb = limit_mb

    def write(self, data: bytes) -> int:
        if self._file.tell() + len(data) > self._limit_mb * MB:
            raise Refuse(
                f"The sandbox is over the limit of {self._limit_mb} MB when packed. "
                "Send fewer input files, or read the large ones from storage."
            )
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


def pack_sandbox(files: Mapping[str, Path], artifacts: Artifacts, limit_mb: int) -> str:
    """Store files and folders as a gzipped tar file, each under its key. Links are followed."""
    with tempfile.NamedTemporaryFile() as packed:
        try:
            with (
                gzip.GzipFile("", "wb", 1, _Capped(packed, limit_mb), mtime=0) as zipped,
                tarfile.open(fileobj=zipped, mode="w", dereference=True) as tar,
            ):
                for name, path in sorted(files.items()):
                    tar.add(path, name, filter=_anonymous)
        except OSError as error:
            raise Refuse(f"{error.filename} cannot go into the sandbox: {error.strerror}.") from None
        packed.flush()
        return artifacts.put_file(Path(packed.name))


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    if not (member.isfile() or member.isdir()):
        raise Refuse(f"{member.name} cannot go into the sandbox: it is neither a file nor a folder.")
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
