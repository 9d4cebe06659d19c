"""Reads progress.json, in which a script says how far it got."""

import json
from typing import Any, Dict, List, Tuple

from .earlier_files import is_new
from .failure import BAD_REPORT, Failure
from .inputs import note_skipped
from .job import Job

PROGRESS_NAME = "progress.json"
MAX_PROGRESS_BYTES = 2 * 1024 * 1024
PROGRESS_EXAMPLE = '{"events": 1200, "lumis": {"355100": [[1, 40], [42, 42]]}, "skipped": ["/store/a.root"]}'


def read_progress(job: Job) -> None:
    """An invalid file fails the job. If it were ignored, the job would count as having done all its work."""
    path = job.folder / PROGRESS_NAME
    if not is_new(job, path):
        return
    try:
        if path.stat().st_size > MAX_PROGRESS_BYTES:
            raise ValueError(f"it is larger than {MAX_PROGRESS_BYTES >> 20} MB")
        counts = _checked_progress(json.loads(path.read_bytes(), object_pairs_hook=_each_key_once))
    except (ValueError, RecursionError) as error:
        raise Failure(
            BAD_REPORT, f"progress.json cannot be used: {error}. Its form is {PROGRESS_EXAMPLE}."
        ) from None
    asked = job.spec["events"] if job.spec["first_lumi"] is not None else 0
    if "lumis" not in counts and counts.get("events", asked) < asked:
        raise Failure(
            BAD_REPORT,
            f"progress.json says that {counts['events']} of the job's {asked} events were generated, and not "
            "which. Name the finished lumis too; or count all events, also those that a filter has dropped.",
        )
    note_skipped(job, [[name] for name in counts.pop("skipped", ())], PROGRESS_NAME)
    job.report.update(counts)
    if "lumis" in counts:  # they replace cmsRun's lumis, so its list of files no longer fits
        job.report.pop("inputs", None)


def _each_key_once(pairs: List[Tuple[str, Any]]) -> Dict[str, Any]:
    found: Dict[str, Any] = {}
    for key, value in pairs:
        plain = str(int(key)) if key.isdecimal() else key.lower()
        if plain in found:
            raise ValueError(f"it has the key {plain[:40]!r} twice")
        found[plain] = value
    return found


def _checked_progress(progress: object) -> Dict[str, Any]:
    if not isinstance(progress, dict):
        raise ValueError("it is not a JSON object")
    given = {key: value for key, value in progress.items() if value is not None}
    unknown = sorted(given.keys() - {"events", "lumis", "skipped"})
    if unknown:
        raise ValueError(f"it has the unknown key {unknown[0][:40]!r}")
    if "events" in given:
        given["events"] = _checked_count(given["events"], "events")
    if "lumis" in given:
        if not isinstance(given["lumis"], dict):
            raise ValueError("lumis is not an object of runs")
        given["lumis"] = {
            _checked_run(run): _checked_ranges(ranges, run) for run, ranges in given["lumis"].items()
        }
    skipped = given.get("skipped", [])
    if not isinstance(skipped, list) or not all(isinstance(name, str) for name in skipped):
        raise ValueError("skipped is not a list of file names")
    return given


def _checked_count(value: Any, what: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise ValueError(f"{what} is not a whole number from 0 up")
    return int(value)


def _checked_run(text: str) -> int:
    return _checked_count(int(text) if text.isdecimal() else None, f"the run {text[:40]!r}")


def _checked_ranges(ranges: object, run: str) -> List[List[int]]:
    if not isinstance(ranges, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in ranges):
        raise ValueError(f"run {run} is not a list of [first, last] pairs")
    pairs = [[_checked_count(end, f"a lumi of run {run}") for end in pair] for pair in ranges]
    if any(first > last for first, last in pairs):
        raise ValueError(f"a range of run {run} ends before it begins")
    return pairs
