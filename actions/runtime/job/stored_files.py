"""Describes the files that a job has written to storage, for its report."""

import zlib
from pathlib import Path
from typing import Any, Dict, Optional, Tuple

from .exchange import blocks
from .job import Job
from .outputs import numbered

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def described(
    job: Job,
    name: str,
    path: Path,
    *,
    lfn: str,
    site: str,
    temporary_lfn: Optional[str] = None,
    pfn: Optional[str] = None,
) -> Dict[str, Any]:
    """Return the fields of an OutputFile. `name` has the job's id in it; `site` is where the file now is."""
    declared = {numbered(output, job.id): output for output in job.task["outputs"]}.get(name)
    adler32, cksum, size = _checksums(path)
    return {
        **job.written.get(declared or "", {}),
        "kind": job.task["kinds"][declared] if declared else "log",
        "lfn": lfn,
        "size": size,
        "adler32": f"{adler32:08x}",
        "cksum": cksum,
        "site": site,
        **({"temporary_lfn": temporary_lfn, "pfn": pfn} if temporary_lfn else {}),
    }


def _checksums(path: Path) -> Tuple[int, int, int]:
    """POSIX's cksum is zlib's CRC-32 with all bits in the other order, over the content and its length."""
    adler32, crc, size = 1, 0xFFFFFFFF, 0
    for block in blocks(path):
        adler32 = zlib.adler32(block, adler32)
        crc = zlib.crc32(block.translate(_MIRRORED), crc)
        size += len(block)
    crc = zlib.crc32(size.to_bytes((size.bit_length() + 7) // 8, "little").translate(_MIRRORED), crc)
    return adler32, int(f"{crc:032b}"[::-1], 2), size
