"""Checks a sandbox against the limits by reading its members' headers. Nothing is unpacked to disk."""

import bz2
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from worker.errors import Refuse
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
