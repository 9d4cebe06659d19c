"""Reads a file once for its size and checksums."""

import zlib
from pathlib import Path
from typing import Any, Dict, Iterator

from .failure import INTERNAL, Failure

BLOCK = 1 << 20
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(BLOCK), b"")
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> Failure:
    return Failure(INTERNAL, f"The output {path.name} cannot be read: {error.strerror}.")


def checksums(path: Path) -> Dict[str, Any]:
    """POSIX's cksum is zlib's CRC-32 with all bits in the other order, over the content and its length."""
    adler32, crc, size = 1, 0xFFFFFFFF, 0
    for block in blocks(path):
        adler32 = zlib.adler32(block, adler32)
        crc = zlib.crc32(block.translate(_MIRRORED), crc)
        size += len(block)
    crc = zlib.crc32(size.to_bytes((size.bit_length() + 7) // 8, "little").translate(_MIRRORED), crc)
    return {"size": size, "adler32": f"{adler32:08x}", "cksum": int(f"{crc:032b}"[::-1], 2)}
