"""Finds the hash of the configuration that made an EDM file, where cmsRun's report does not give it."""

import re
import shutil
import tempfile
from typing import Iterable, Mapping, Optional

from .failure import NO_PSET_HASH, Failure
from .job import Job
from .process import run

_HISTORY_LINE = re.compile(r"(\s+).*\(([0-9a-f]{32})\)\s*")


def add_hashes(job: Job, environment: Mapping[str, str]) -> None:
    """A file without its hash would be published in another dataset than those of the other jobs."""
    for name, facts in job.written.items():
        lacks_it = "pset_hash" in facts and not facts["pset_hash"]
        if lacks_it and job.kind_of(name) == "edm" and (job.folder / name).is_file():
            facts["pset_hash"] = _dumped_hash(job, name, environment)


def _dumped_hash(job: Job, name: str, environment: Mapping[str, str]) -> str:
    problem = "the release has no edmProvDump"
    if shutil.which("edmProvDump", path=environment["PATH"]):
        with tempfile.TemporaryFile(dir=str(job.scratch)) as dump:
            status = run(job, ["edmProvDump", f"file:{name}"], environment, streams=(dump, dump))
            dump.seek(0)
            found = _latest_process(line.decode(errors="replace") for line in dump)
        if found and not status:
            return found
        problem = f"edmProvDump ended with code {status}" if status else "edmProvDump shows no history"
    raise Failure(
        NO_PSET_HASH,
        f"{name} cannot be published without the hash of its configuration, and {problem}. "
        "If it is no EDM file, set Data.publication = False.",
    )


def _latest_process(lines: Iterable[str]) -> Optional[str]:
    """The history is a tree, in which each process is indented under the one that made its input."""
    rest = iter(lines)
    for line in rest:
        if line.strip() == "Processing History:":
            break
    by_depth = {}
    for process in map(_HISTORY_LINE.fullmatch, rest):
        if not process:
            break
        by_depth[len(process[1])] = process[2]
    return by_depth[max(by_depth)] if by_depth else None
