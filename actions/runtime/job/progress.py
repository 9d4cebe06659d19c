"""Reads progress.json, in which a script says how far it got."""

import json
from typing import Any, Dict, List, Optional, Tuple

from .failure import BAD_REPORT, Failure
from .job import Job

MAX_BYTES = 2 * 1024 * 1024
FORM = '{"events": 1200, "lumis": {"355100": [[1, 40], [42, 42]]}}'


Stamp = Optional[Tuple[int, int]]


def progress_stamp(job: Job) -> Stamp:
    """Taken before the script runs, so that an input of that name is not mistaken for its report."""
    path = job.folder / "progress.json"
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None


def read_progress(job: Job, before: Stamp) -> None:
    """Unless cmsRun has counted for the script, nothing is known of each input file but its name."""
    _read_counts(job, before)
    if job.spec["files"] and job.spec["first_event"] is None:
        job.report.setdefault("inputs", [{"lfn": name} for name in job.spec["files"]])


def _read_counts(job: Job, before: Stamp) -> None:
    path = job.folder / "progress.json"
    if progress_stamp(job) in (None, before):
        return
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
        counts = _checked(json.loads(path.read_bytes()))
        job.report.update(counts)
        if counts:
            job.report.pop("inputs", None)
    except (ValueError, RecursionError) as error:
        problem = f"progress.json cannot be used: {error}. Its form is {FORM}."
        # A job that may stop early would otherwise be taken to have done all its lumis.
        if job.spec["ramp_down_s"] is not None:
            raise Failure(BAD_REPORT, problem) from None
        job.log.note(problem)


def _checked(progress: object) -> Dict[str, Any]:
    if not isinstance(progress, dict):
        raise ValueError("it is not a JSON object")
    given = {key.lower(): value for key, value in progress.items() if value is not None}
    unknown = sorted(given.keys() - {"events", "lumis"})
    if unknown:
        raise ValueError(f"it has the unknown key {unknown[0][:40]!r}")
    if "events" in given:
        given["events"] = _count(given["events"], "events")
    if "lumis" in given:
        if not isinstance(given["lumis"], dict):
            raise ValueError("lumis is not an object of runs")
        given["lumis"] = {_run(run): _ranges(ranges, run) for run, ranges in given["lumis"].items()}
    return given


def _count(value: Any, what: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise ValueError(f"{what} is not a whole number from 0 up")
    return int(value)


def _run(text: str) -> int:
    return _count(int(text) if text.isdecimal() else None, f"the run {text[:40]!r}")


def _ranges(ranges: object, run: str) -> List[List[int]]:
    if not isinstance(ranges, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in ranges):
        raise ValueError(f"run {run} is not a list of [first, last] pairs")
    pairs = [[_count(end, f"a lumi of run {run}") for end in pair] for pair in ranges]
    if any(first > last for first, last in pairs):
        raise ValueError(f"a range of run {run} ends before it begins")
    return pairs
