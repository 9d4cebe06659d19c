"""Describes the files that a job has written to storage, for its report."""

from pathlib import Path
from typing import Any, Dict, Optional

from .checksums import checksums
from .job import Job
from .outputs import numbered


def describe_stored(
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
    declared = {
        numbered(output, job.id): output for output in [*job.task["outputs"], *job.continuations]
    }.get(name)
    return {
        **job.written.get(declared or "", {}),
        "kind": job.kind_of(declared) if declared else "log",
        "lfn": lfn,
        **checksums(path),
        "site": site,
        **({"temporary_lfn": temporary_lfn, "pfn": pfn} if temporary_lfn else {}),
    }
