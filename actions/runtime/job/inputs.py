"""Says which of its input files a job has read, under the names that it was given."""

import posixpath
import re
from typing import Dict, Iterable, Optional, Sequence, Set

from .failure import BAD_REPORT, Failure
from .job import Job
from .text import readable


class GivenFiles:
    """Finds the job's own name for a file that a program has opened by a URL, or as a local copy."""

    def __init__(self, job: Job) -> None:
        self._primary = {readable(name) for name in job.spec["files"]}
        self._by_path: Dict[str, Set[str]] = {}
        self._by_file_name: Dict[str, Set[str]] = {}
        for name in self._primary.union(map(readable, job.spec["parents"])):
            path = _plain_path(name)
            for ending in (path, path[max(path.find("/store/"), 0) :]):
                self._by_path.setdefault(ending, set()).add(name)
            self._by_file_name.setdefault(posixpath.basename(path), set()).add(name)

    def find(self, *spellings: str) -> Optional[str]:
        """Return None unless exactly one primary file is meant."""
        for spelling in filter(None, spellings):
            fitting = {spelling} if spelling in self._primary else self._fitting(_plain_path(spelling))
            if len(fitting) == 1:
                return next(iter(fitting & self._primary), None)
        return None

    def _fitting(self, path: str) -> Set[str]:
        for slash in re.finditer("^|/", path):
            if path[slash.start() :] in self._by_path:
                return self._by_path[path[slash.start() :]]
        # A different LFN is a different file, even if its base name is the same.
        return set() if "/store/" in path else self._by_file_name.get(posixpath.basename(path), set())


def _plain_path(name: str) -> str:
    if "://" in name:
        name = re.sub(r"^\w+://[^/]*|\?(.*=(?=/store/)|.*)", "", name)
    return re.sub("/+", "/", posixpath.normpath(re.sub("^file:", "", name.strip())))


def note_skipped(job: Job, files: Iterable[Sequence[str]], source: str) -> None:
    """Add skipped files to the report. Each of `files` is a list of the names that one file is given.

    A name that fits no input file fails the job. If it were ignored, the file would count as read.
    """
    given = GivenFiles(job)
    read = {file["lfn"] for file in job.report.get("inputs", ()) if file.get("events")}
    skipped = dict.fromkeys(job.report.get("skipped", ()))
    for spellings in files:
        name = given.find(*spellings)
        named = next(filter(None, spellings), "a file without a name")[:500]
        if job.spec["first_lumi"] is not None:  # it generates its events, so this is pile-up or the like
            job.log.note(f"The job skipped {named}")
            continue
        if name is None:
            raise Failure(
                BAD_REPORT,
                f"{source} says that {named} was skipped, which is not one of the job's input files.",
            )
        if name in read:
            raise Failure(BAD_REPORT, f"{source} says that {name} was skipped, but events were read from it.")
        job.log.note(f"The job skipped {name}")
        skipped[name] = None
    if skipped:
        job.report["skipped"] = list(skipped)


def list_inputs(job: Job) -> None:
    """List the files that were read: with cmsRun's counts if it gave any, otherwise by name only."""
    if job.spec["files"] and job.spec["first_event"] is None:
        inputs = job.report.get("inputs", [{"lfn": readable(name)} for name in job.spec["files"]])
        skipped = set(job.report.get("skipped", ()))
        job.report["inputs"] = [file for file in inputs if file["lfn"] not in skipped]
