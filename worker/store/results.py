"""Reads the archive that an attempt sent back. The job made it, so it may be broken or name any path."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from worker.contracts.artifacts import Artifacts
from worker.reading import MB

OUTPUTS, LOGS = "outputs", "logs"
MAIN_LOG = "job_out.txt"
"""Among the LOGS."""

Chunks = Iterator[bytes]
"""A file's content, a MB at a time."""


class DamagedResult(Exception):
    pass


def result_files(artifacts: Artifacts, result: str | None, folder: str) -> Iterator[tuple[str, Chunks]]:
    """Yield the files in a folder of `Attempt.result`, each to be read before the next is asked for.

    Both this and the reading may raise DamagedResult.
    """
    if result is None:
        return
    with artifacts.open(result) as packed, _noticing_damage(), zipfile.ZipFile(packed) as archive:
        for member in archive.infolist():
            parts = PurePosixPath(member.filename).parts
            if len(parts) > 1 and parts[0] == folder and ".." not in parts and not member.is_dir():
                yield "/".join(parts[1:]), _chunks(archive, member)


def _chunks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Chunks:
    with _noticing_damage(), archive.open(member) as content:
        yield from iter(lambda: content.read(MB), b"")


@contextmanager
def _noticing_damage() -> Iterator[None]:
    try:
        yield
    # zipfile meets a password or an unknown method with a RuntimeError.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        raise DamagedResult(str(error) or "it is cut short") from None
