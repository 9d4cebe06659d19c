"""Reads an attempt's report and archive. The job made them, so they may be broken or name any path."""

import errno
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import IO

import msgspec

from worker.contracts.storage import Artifacts
from worker.errors import Retry
from worker.model.bulk import in_bulk
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt
from worker.reading import MB

OUTPUTS, LOGS = "outputs", "logs"
MAIN_LOG = "job_out.txt"
"""The job's own log, in the folder LOGS."""

Chunks = Iterator[bytes]
"""A file's content, a MB at a time."""
_UNPACKING_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError)


class DamagedResult(Exception):
    """The archive that an attempt sent back is lost, or cannot be unpacked."""


def result_files(artifacts: Artifacts, result: str | None, folder: str) -> Iterator[tuple[str, Chunks]]:
    """Yield the files in a folder of `Attempt.result`, each to be read before the next is asked for.

    Both this and the reading may raise DamagedResult.
    """
    if result is None:
        return
    with noticing_loss(or_unreadable=True), artifacts.open(result) as packed:
        yield from files_in(packed, folder)


def files_in(packed: IO[bytes], folder: str) -> Iterator[tuple[str, Chunks]]:
    with _noticing_damage(), zipfile.ZipFile(packed) as archive:
        wanted = _members(archive, folder)
        for name, member in wanted.items():
            yield name, _chunks(archive, member)
        # A damaged name in the index would hide its file. open() compares it with the name in the header.
        for member in {*archive.infolist()} - {*wanted.values()}:
            archive.open(member).close()


def contents(packed: IO[bytes], limit: int | None = None) -> dict[str, tuple[int, str]]:
    """Return the size and the Adler-32 of each output, or raise DamagedResult. This reads all of them.

    A small archive can unpack to any size, so `limit` bounds the bytes of all its outputs.
    """
    found, total = {}, 0
    for name, chunks in files_in(packed, OUTPUTS):
        size, checksum = 0, 1
        for chunk in chunks:
            size, total, checksum = size + len(chunk), total + len(chunk), zlib.adler32(chunk, checksum)
            if limit and total > limit:
                raise DamagedResult(f"its outputs unpack to more than {limit // MB:,} MB")
        found[name] = size, f"{checksum:08x}"
    return found


def stored_contents(artifacts: Artifacts, result: str) -> dict[str, tuple[int, str]]:
    with noticing_loss(), artifacts.open(result) as packed:
        with suppress(DamagedResult):
            return contents(packed)
        # zipfile reports a failed read as damage. Read the bytes without it, so that an outage raises Retry.
        packed.seek(0)
        while packed.read(MB):
            pass
        return contents(packed)


def unlike_report(found: Mapping[str, tuple[int, str]], report: JobReport) -> str | None:
    """Say how the outputs in a result differ from those that the job's report lists, if they do."""
    if report.returned is None:
        return None
    listed = {file.name: (file.size, file.adler32) for file in report.returned}
    for name in sorted(listed.keys() | found.keys()):
        if name not in found:
            return f"its result lacks the output {name}"
        if found[name] != listed.get(name):
            return f"the output {name} in its result is not the file that its report describes"
    return None


def checksums(artifacts: Artifacts, result: str | None, folder: str) -> dict[str, tuple[int, int]]:
    """Return the size and the CRC-32 of each file that `result_files` would yield."""
    if result is None:
        return {}
    with noticing_loss(or_unreadable=True), artifacts.open(result) as packed, _noticing_damage():
        members = _members(zipfile.ZipFile(packed), folder)
    return {name: (member.file_size, member.CRC) for name, member in members.items()}


def _members(archive: zipfile.ZipFile, folder: str) -> dict[str, zipfile.ZipInfo]:
    return {
        "/".join(parts[1:]): member
        for member in archive.infolist()
        if len(parts := PurePosixPath(member.filename).parts) > 1
        if parts[0] == folder and ".." not in parts and not member.is_dir()
    }


@contextmanager
def noticing_loss(*, or_unreadable: bool = False) -> Iterator[None]:
    """Raise DamagedResult if one artifact is lost. An outage of the store stays a Retry.

    `or_unreadable` is for callers that only copy or show a file, and should go on to the next one. No job may
    fail because of such an error: a disk that is away and a credential that has expired give it too.
    """
    try:
        yield
    except Retry as error:
        cause = error.__cause__
        if isinstance(cause, FileNotFoundError | IsADirectoryError):
            raise DamagedResult("the artifact store does not have it") from None
        if or_unreadable and isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EIO):
            raise DamagedResult(f"the artifact store cannot read it: {cause.strerror}") from None
        raise


def _chunks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Chunks:
    with _noticing_damage(), archive.open(member) as content:
        yield from iter(lambda: content.read(MB), b"")


@contextmanager
def _noticing_damage() -> Iterator[None]:
    try:
        yield
    # zipfile raises RuntimeError for an encrypted file or an unknown method.
    except (*_UNPACKING_ERRORS, RuntimeError, ValueError, OverflowError, OSError) as error:
        raise DamagedResult(str(error) or "it is cut short") from None


@in_bulk()
def report_of(artifacts: Artifacts, attempt: Attempt) -> JobReport:
    """Return an attempt's report. If none is stored, it has only the lumis that `Attempt` has."""
    if attempt.report is None:
        return JobReport(lumis=attempt.lumis)
    return msgspec.json.decode(artifacts.get(attempt.report), type=JobReport)
