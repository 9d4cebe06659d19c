"""Finds the declared outputs, checks that they are complete, and gives them CRAB's names and checksums.

Of a ROOT file only the header is read, as TFile does when it opens one.
"""

import os
import posixpath
import struct
import zlib

from .failure import INTERNAL, NO_OUTPUT, TOO_MUCH_OUTPUT, Failure
from .job import DESCRIPTION, Job, is_new
from .light import IO, Any, Collection, Dict, Iterator, Mapping, Optional, Sequence, Tuple, re
from .paths import Path
from .result import check_size, printable, replacing

MB = 1024 * 1024
CRABS_LOG = "cmsRun-stdout.log"

BLOCK = 1 << 20
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

ROOT_MAGIC = b"root\0"
"""The NUL is the first byte of the version. It tells a ROOT file from a text that begins with "root"."""
LARGE_FILE, LARGE_RECORD = 1_000_000, 1000
"""Added to the version of a header, and of a directory or key, whose positions take 8 bytes."""


def numbered(name: str, job_id: str) -> str:
    """Put the job's id before the last dot: a.tar.gz becomes a.tar_7.gz."""
    folder, file = posixpath.split(name)
    stem, dot, suffix = file.rpartition(".")
    return posixpath.join(folder, f"{stem}_{job_id}.{suffix}" if dot else f"{file}_{job_id}")


def continuation(name: str, number: int) -> str:
    """An output module that has reached its maxSize goes on from out.root to out001.root."""
    stem = name[: -len(".root")] if name.endswith(".root") else name
    return f"{stem}{number:03d}{name[len(stem) :]}"


def declared_outputs(job: Job) -> Dict[str, Path]:
    """Return the files, with their continuations, by their final names."""
    paths = {name: job.folder / name for name in [*job.task["outputs"], *job.continuations]}
    if CRABS_LOG in paths and not is_new(job, paths[CRABS_LOG]):
        with replacing(paths[CRABS_LOG]) as file:
            file.write(job.log.so_far())
    missing = [name for name, path in paths.items() if not is_new(job, path)]
    if missing:
        raise missing_outputs(job, missing)
    job.report["output_bytes"] = sum(path.stat().st_size for path in paths.values())
    check_whole(job, paths.values())
    return {numbered(name, job.id): path for name, path in paths.items()}


def check_whole(job: Job, paths: Collection[Path]) -> None:
    further = {name: re.sub(r"_+\d+(\.[^.]*)?$", r"\1", name) for name in list(job.log.further_files)}
    for path in paths:
        for rest in (path.parent / name for name, first in sorted(further.items()) if first == path.name):
            if rest.is_file() and rest not in paths:
                raise Failure(
                    NO_OUTPUT,
                    f"A tree went on from {path.name} to {rest.name}, which is not among the outputs. Raise "
                    "TTree::SetMaxTreeSize, or merge the files into the first and remove the others.",
                )
        try:
            problem = damage(path)
        except OSError as error:
            raise unreadable(path, error) from None
        if problem:
            name = os.path.relpath(path, job.folder)
            raise Failure(NO_OUTPUT, f"The output {name} is a ROOT file that {problem}.{job.log.quote()}")


def missing_outputs(job: Job, names: Sequence[str]) -> Failure:
    import difflib

    names_here = {path.name for path in job.folder.entries()} - job.found - {DESCRIPTION}
    present = {name.lower(): name for name in names_here}
    problems = []
    for name in names:
        path = job.folder / name
        if path.is_dir() and not job.spec["command"]:
            problems.append(f"The output {name} is a folder; pack it into one file.")
        elif path.exists():
            problems.append(
                f"The job did not write its output {name}, which was there before its program ran."
            )
        elif name in job.continuations:
            problems.append(
                f"cmsRun went on from {job.continuations[name]} to {name}, which is gone. "
                "Leave it beside the first, or take maxSize off the output module."
            )
        else:
            close = difflib.get_close_matches(name.lower(), present, n=1, cutoff=0.8)
            hint = f" (there is a {present[close[0]]})" if close else ""
            problems.append(f"The job did not write its output {name}{hint}.")
    return Failure(NO_OUTPUT, " ".join(problems) + job.log.quote())


def return_outputs(job: Job, files: Mapping[str, Path]) -> None:
    """Send files back through the schedd. Their size is limited, because all users share its disk."""
    size_mb = sum(path.stat().st_size for path in files.values()) / MB
    if size_mb > job.task["max_returned_mb"]:
        raise Failure(
            TOO_MUCH_OUTPUT,
            f"The outputs take {size_mb:.1f} MB, and at most {job.task['max_returned_mb']} MB per job come "
            "back through the schedd. Use smaller jobs, or send the outputs to a storage site.",
        )
    declared = {numbered(name, job.id): name for name in job.written}
    listed = [
        _returned(name, path, job.written.get(declared.get(name, ""), {})) for name, path in files.items()
    ]
    check_size({**job.report, "returned": listed})
    job.report["returned"] = listed
    job.returned.update({f"outputs/{name}": path for name, path in files.items()})


def _returned(name: str, path: Path, written: Mapping[str, Any]) -> Dict[str, Any]:
    """Return the fields of a ReturnedFile."""
    facts = {**written, **checksums(path), "name": printable(name)}
    return {key: facts[key] for key in ("name", "size", "adler32", "events", "lumis") if key in facts}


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
