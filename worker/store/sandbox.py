"""Packs the files that a user sends with a task, and checks a sandbox's size without unpacking it to disk."""

import bz2
import gzip
import lzma
import re
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from worker.contracts.storage import Artifacts
from worker.errors import Refuse
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.reading import MB
from worker.settings.core import LimitSettings

MAX_HEADER_KB = 64
ARCHIVE = re.compile(r"\.(tar|tgz|tbz|tbz2|txz|tar\.\w+)$", re.IGNORECASE)
"""The input files that a job unpacks too."""

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x5d\x00\x00": lzma.open,
}
_DAMAGE = (
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    ValueError,
    IndexError,
    RecursionError,
)
_REMEDY = "Send fewer input files, or read the large ones from storage."


class Tally:
    """Adds up members, and raises Refuse as soon as a limit is passed."""

    def __init__(self, limits: LimitSettings) -> None:
        self._limits = limits
        self._files = self._bytes = 0

    def add(self, size: int) -> None:
        self._files += 1
        self._bytes += max(size, 0)
        if self._files > self._limits.max_sandbox_files:
            raise Refuse(
                f"The sandbox is over the limit of {self._limits.max_sandbox_files} files and folders, "
                f"with those in its tar files. {_REMEDY}"
            )
        if self._bytes > self._limits.max_unpacked_mb * MB:
            raise Refuse(
                f"The sandbox is over the limit of {self._limits.max_unpacked_mb} MB when unpacked, "
                f"with what its tar files hold. {_REMEDY}"
            )


def over_the_packed_limit(limit_mb: int) -> Refuse:
    return Refuse(f"The sandbox is over the limit of {limit_mb} MB when packed. {_REMEDY}")


def check_sandbox(path: Path, limits: LimitSettings) -> None:
    """Raise Refuse if a sandbox is over `settings.limits`. A damaged one counts as far as it can be read."""
    if path.stat().st_size > limits.max_sandbox_mb * MB:
        raise over_the_packed_limit(limits.max_sandbox_mb)
    with path.open("rb") as packed:
        _count(packed, Tally(limits), with_inner=True)


def _count(packed: Any, tally: Tally, *, with_inner: bool) -> None:
    with suppress(*_DAMAGE):
        start = packed.peek(8)
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        stream: Any = _HeaderLimit(opener(packed) if opener else packed)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                tally.add(member.size)
                if with_inner and member.isfile() and ARCHIVE.search(member.name):
                    stream.left = None
                    _count(tar.extractfile(member), tally, with_inner=False)
                stream.left = MAX_HEADER_KB * 1024


class _HeaderLimit:
    """Limits the size of a member's headers, which tarfile would read into memory however long they are."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.left: int | None = MAX_HEADER_KB * 1024

    def read(self, size: int) -> Any:
        if self.left is not None:
            self.left -= size
            if size < 0 or self.left < 0:
                raise Refuse(
                    f"A file in the sandbox is over the limit of {MAX_HEADER_KB} KB of name and attributes."
                )
        return self._stream.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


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
    member.mtime = int(member.mtime)  # a fraction needs a further header, for which a job would load tarfile
    return member
