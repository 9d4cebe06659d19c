"""Finds the declared outputs, and gives them CRAB's names."""

import posixpath
from pathlib import Path
from typing import Any, Dict, Mapping, Sequence

from .checksums import checksums
from .failure import NO_OUTPUT, TOO_MUCH_OUTPUT, Failure
from .job import DESCRIPTION, Job
from .result import check_size, printable

MB = 1024 * 1024
CRABS_LOG = "cmsRun-stdout.log"


def numbered(name: str, job_id: str) -> str:
    """Put the job's id before the last dot: a.tar.gz becomes a.tar_7.gz."""
    folder, file = posixpath.split(name)
    stem, dot, suffix = file.rpartition(".")
    return posixpath.join(folder, f"{stem}_{job_id}.{suffix}" if dot else f"{file}_{job_id}")


def declared_outputs(job: Job) -> Dict[str, Path]:
    """Return the files by their final names."""
    paths = {name: job.folder / name for name in job.task["outputs"]}
    if CRABS_LOG in paths:
        job.offer(CRABS_LOG, job.log.so_far())
    missing = [name for name, path in paths.items() if not path.is_file()]
    if missing:
        raise missing_outputs(job, missing)
    job.report["output_bytes"] = sum(path.stat().st_size for path in paths.values())
    return {numbered(name, job.id): path for name, path in paths.items()}


def missing_outputs(job: Job, names: Sequence[str]) -> Failure:
    import difflib

    names_here = {path.name for path in job.folder.glob("*")} - job.found - {DESCRIPTION}
    present = {name.lower(): name for name in names_here}
    problems = []
    for name in names:
        if (job.folder / name).is_dir():
            problems.append(f"The output {name} is a folder; pack it into one file.")
            continue
        close = difflib.get_close_matches(name.lower(), present, n=1, cutoff=0.8)
        hint = f" (there is a {present[close[0]]})" if close else ""
        problems.append(f"The job did not write its output {name}{hint}.")
    return Failure(NO_OUTPUT, " ".join(problems) + job.log.quote())


def hand_back(job: Job, files: Mapping[str, Path]) -> None:
    """Send files back through the schedd, whose disk all users share."""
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
