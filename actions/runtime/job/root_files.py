"""Reads the header of a ROOT file, as TFile does when it opens one."""

import os
import struct
from pathlib import Path
from typing import IO, Any, Optional, Tuple

ROOT_MAGIC = b"root\0"
"""The NUL is the first byte of the version. It tells a ROOT file from a text that begins with "root"."""
LARGE_FILE, LARGE_RECORD = 1_000_000, 1000
"""Added to the version of a header, and of a directory or key, whose positions take 8 bytes."""


def damage(path: Path) -> Optional[str]:
    """Return what is wrong with an incomplete ROOT file, and None for any other file, whatever its name."""
    with path.open("rb") as file:
        start = file.read(len(ROOT_MAGIC))
        if start != ROOT_MAGIC:
            is_cut = start and ROOT_MAGIC.startswith(start) and path.suffix == ".root"
            return "was cut short within its header" if is_cut else None
        size = os.fstat(file.fileno()).st_size
        try:
            version, begin = _unpack_at(file, 4, ">ii")
            end, seek_free, name_bytes = _unpack_at(file, 12, ">qq8xi" if version >= LARGE_FILE else ">ii8xi")
            if end > size:
                return f"was cut short: it has {size} of its {end} bytes"
            (version,) = _unpack_at(file, begin + name_bytes, ">h")
            (seek_keys,) = _unpack_at(
                file, begin + name_bytes, ">34xq" if version > LARGE_RECORD else ">26xi"
            )
        except struct.error:
            return "was cut short within its header"
        # Closing writes the list of keys and that of free segments, and then notes where they are.
        if not (begin < seek_keys < size and begin < seek_free < size):
            return "was never closed"
        if _has_basket_at(file, end):
            return "was never closed after its last entries"
    return None


def _has_basket_at(file: IO[bytes], position: int) -> bool:
    """A closed file may be longer than its header says, but only by records that were deleted."""
    try:
        length, version = _unpack_at(file, position, ">ih")
        own, _, kind = _unpack_at(file, position + 18, ">qq8s" if version > LARGE_RECORD else ">ii8s")
    except struct.error:
        return False
    return bool(length > 0 and own == position and kind == b"\7TBasket")


def _unpack_at(file: IO[bytes], position: int, form: str) -> Tuple[Any, ...]:
    file.seek(max(position, 0))
    return struct.unpack(form, file.read(struct.calcsize(form)))
