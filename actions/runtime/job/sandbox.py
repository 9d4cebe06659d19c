"""Unpacks the user's files."""

from __future__ import annotations

import tarfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from .failure import BAD_SANDBOX, Failure
from .job import Job

ARCHIVES = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")


def unpack(archive: Path, folder: Path, wanted: Callable[[PurePosixPath], bool] | None = None) -> list[str]:
    """Return the names of the members that were unpacked."""
    try:
        with tarfile.open(archive) as tar:
            members = [member for member in tar if wanted is None or wanted(PurePosixPath(member.name))]
            for member in members:
                if member.name.startswith("/") or ".." in PurePosixPath(member.name).parts:
                    raise tarfile.TarError(f"{member.name} lies outside the job's folder")
                if member.isdir():
                    member.mode |= 0o700
                elif (folder / member.name).is_symlink():
                    # As tar does: replace a link that scram made, and do not write through it.
                    (folder / member.name).unlink()
            # Newer Pythons would otherwise refuse the links into /cvmfs that a CMSSW area holds.
            tar.extraction_filter = getattr(tarfile, "tar_filter", None)
            tar.extractall(folder, members)
    except (tarfile.TarError, zlib.error, EOFError, OSError, KeyError) as error:
        raise Failure(BAD_SANDBOX, f"{archive.name} cannot be unpacked: {error}.") from None
    return [member.name for member in members]


def unpack_archives(job: Job, names: Iterable[str]) -> None:
    """Unpack the tar files among the inputs, and keep them. One that is no tar file is just a file."""
    for name in names:
        if name.lower().endswith(ARCHIVES) and (job.folder / name).is_file():
            try:
                unpack(job.folder / name, job.folder)
            except Failure as failure:
                job.log.note(str(failure))


def unpack_sandbox(job: Job) -> None:
    if job.sandbox.exists():
        unpack_archives(job, unpack(job.sandbox, job.folder))
    if (job.folder / "job.json").exists():
        job.log.note("The input file job.json is replaced by the description of this job.")
    job.write_description()
