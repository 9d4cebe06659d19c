"""Unpacks the user's files."""

import os
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Callable, Iterator, List, Sequence

from .failure import BAD_SANDBOX, TERMINATED, Failure
from .job import Job
from .place import RESERVED
from .process import run
from .text import native

_ARCHIVE = re.compile(r"\.(tar|tgz|tbz|tbz2|txz|tar\.\w+)$", re.IGNORECASE)


class _LeadsOutside(Failure):
    """An archive names a path outside the job's folder. The user's script may still unpack it itself."""


def unpack(archive: Path, folder: Path, wanted: Callable[[PurePosixPath], bool]) -> List[str]:
    """Return the names of the files that were unpacked."""
    files = []

    def members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        for member in tar:
            member.name, member.linkname = native(member.name), native(member.linkname)
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts:
                why = f"{member.name} lies outside the job's folder"
                raise _LeadsOutside(BAD_SANDBOX, f"{archive.name} cannot be unpacked: {why}.")
            if not wanted(name):
                continue
            path = folder / name
            if member.isdir():
                member.mode |= 0o700
            else:
                files.append(str(name))
                # As tar does: replace a symlink that scram made, and do not write through it.
                if path.is_symlink() or (path.is_file() and member.linkname != member.name):
                    path.unlink()
            yield member

    try:
        with tarfile.open(archive, encoding="utf-8") as tar:
            # Newer Pythons would otherwise refuse the symlinks into /cvmfs that a CMSSW area holds.
            tar.extraction_filter = getattr(tarfile, "tar_filter", None)
            tar.extractall(str(folder), members(tar))
    except (tarfile.TarError, zlib.error, EOFError, OSError, KeyError) as error:
        raise Failure(BAD_SANDBOX, f"{archive.name} cannot be unpacked: {error}.") from None
    return files


def unpack_archives(job: Job, inputs: Sequence[str], kept: Sequence[str]) -> None:
    """Unpack the tar files among the inputs, and leave them in place. None may replace a file in `kept`.

    A truncated archive fails the job, which would otherwise run with only a part of its files.
    """
    archives = [name for name in inputs if _ARCHIVE.search(name) and (job.folder / name).is_file()]
    named = {_real(job, PurePosixPath(name)) for name in kept} if archives else set()

    def is_free(name: PurePosixPath) -> bool:
        if _real(job, name) in named:
            job.log.note(f"The input {name} is kept, although an archive holds a file of that name too.")
            return False
        return _is_allowed(job, name)

    for name in archives:
        path = job.folder / name
        if not _is_tar(path):
            # The node's tar may know a compression that its Python lacks.
            _unpack_with_tar(job, path)
            continue
        try:
            unpack(path, job.folder, is_free)
        except _LeadsOutside as error:
            job.log.note(f"The rest of {name} is left as it is: {error}")


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(str(path))
    except (zlib.error, EOFError, OSError):
        return False


def _unpack_with_tar(job: Job, path: Path) -> None:
    try:
        run(job, ["tar", "--extract", "--skip-old-files", "--file", str(path)], job.environment())
    except Failure as failure:
        if failure.code == TERMINATED:
            raise
        job.log.note(f"{path.name} is left as it is: {failure}")


def unpack_sandbox(job: Job) -> None:
    if job.sandbox.exists():
        inputs = unpack(job.sandbox, job.folder, lambda name: _is_allowed(job, name))
        unpack_archives(job, inputs, inputs)
    job.write_description()


def _real(job: Job, name: PurePosixPath) -> str:
    return os.path.join(os.path.realpath(job.folder / name.parent), name.name)


def _is_allowed(job: Job, name: PurePosixPath) -> bool:
    if str(name).startswith(RESERVED):
        job.log.note(f"{name} is not unpacked: names that begin with {RESERVED} are the wrapper's.")
        return False
    return True
