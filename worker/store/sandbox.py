"""Packs the files that a user sends along with a task."""

import bz2
import gzip
import tarfile
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import IO, Any

from worker.contracts.artifacts import Artifacts
from worker.errors import Refuse
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.reading import MB
from worker.settings.core import LimitSettings
from worker.store.sandbox_size import ARCHIVE, Tally, check_sandbox, over_the_packed_limit

SANDBOX = "sandbox"
"""The key in `record.artifacts` of a sandbox that was fetched from a front end."""
NEVER_SENT = (".git", "objs-base", "objs-full")
"""Within folders: history, and scram's object files."""


def sandbox_of(request: TaskRequest, record: Record) -> str | None:
    return record.sent_sandbox or record.artifacts.get(SANDBOX, request.sandbox)


class _Capped:
    """Stops the packing as soon as the limit is passed."""

    def __init__(self, file: IO[bytes], limit_mb: int) -> None:
        self._file = file
        self._limit_mb = limit_mb

    def write(self, data: bytes) -> int:
        if self._file.tell() + len(data) > self._limit_mb * MB:
            raise over_the_packed_limit(self._limit_mb)
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


def pack_sandbox(
    files: Mapping[str, Path],
    artifacts: Artifacts,
    limit_mb: int,
    *,
    tight: bool = False,
    keep_symlinks_in: Collection[str] = (),
    limits: LimitSettings | None = None,
) -> str:
    """Store files and folders as a compressed tar file, each under its key. Symlinks are followed.

    `tight` compresses as slowly and as well as CRAB's client, so that what fits its limit fits ours.
    With `limits`, the unpacked size and the number of files are refused here, and not only by the worker.
    """
    tally, archives = limits and Tally(limits), []

    def counted(member: tarfile.TarInfo) -> None:
        if tally:
            tally.add(member.size)
            archives.extend(ARCHIVE.findall(member.name))

    with tempfile.NamedTemporaryFile() as packed:
        capped: Any = _Capped(packed, limit_mb)
        with (
            bz2.BZ2File(capped, "wb") if tight else gzip.GzipFile("", "wb", 1, capped, mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w") as tar,
        ):
            add_files(tar, files, keep_symlinks_in, counted)
        packed.flush()
        if limits and archives:
            check_sandbox(Path(packed.name), limits)
        return artifacts.put_file(Path(packed.name))


def add_files(
    tar: tarfile.TarFile,
    files: Mapping[str, Path],
    keep_symlinks_in: Collection[str],
    note: Callable[[tarfile.TarInfo], object] = str,
) -> None:
    def noted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if sent := _as_sent(member):
            note(sent)
        return sent

    for name, path in sorted(files.items()):
        tar.dereference = name not in keep_symlinks_in
        try:
            tar.add(path, name, filter=noted)
        except OSError as error:
            raise Refuse(f"{error.filename} cannot go into the sandbox: {error.strerror}.") from None
        except RecursionError:
            raise Refuse(f"{path} cannot go into the sandbox: its folders are nested too deeply.") from None


def _as_sent(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    folder, _, name = member.name.rpartition("/")
    if folder and name in NEVER_SENT:
        return None
    if not (member.isfile() or member.isdir() or member.issym() or member.islnk()):
        raise Refuse(f"{member.name} cannot go into the sandbox: it is neither a file nor a folder.")
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
