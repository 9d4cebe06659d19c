"""Finds the declared outputs, and gives them CRAB's names."""

import os
import posixpath
import re
from pathlib import Path
from typing import Any, Collection, Dict, Mapping, Sequence

from .checksums import checksums, unreadable
from .earlier_files import is_new
from .failure import NO_OUTPUT, TOO_MUCH_OUTPUT, Failure
from .job import DESCRIPTION, Job
from .result import check_size, printable, replacing
from .root_files import damage

MB = 1024 * 1024
CRABS_LOG = "cmsRun-stdout.log"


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
        for rest in (path.with_name(name) for name, first in sorted(further.items()) if first == path.name):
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

    names_here = {path.name for path in job.folder.glob("*")} - job.found - {DESCRIPTION}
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
