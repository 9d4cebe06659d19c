"""Reads what the user's program says of its work, in cmsRun's FrameworkJobReport.xml or in progress.json.

The job's report lists the files that were read and skipped, under the names that the job was given.
"""

import posixpath

from .failure import BAD_REPORT, CMS_EXCEPTION, UNKNOWN_ERROR, Failure
from .job import Job, is_new
from .light import Any, Dict, ElementTree, Iterable, List, Optional, Sequence, Set, Tuple, json, re
from .log import native, readable
from .outputs import continuation

REPORT_NAME = "FrameworkJobReport.xml"

PROGRESS_NAME = "progress.json"
MAX_PROGRESS_BYTES = 2 * 1024 * 1024
PROGRESS_EXAMPLE = '{"events": 1200, "lumis": {"355100": [[1, 40], [42, 42]]}, "skipped": ["/store/a.root"]}'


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


def read_framework_report(job: Job) -> None:
    """Raises Failure with the framework's error, or ValueError if there is no valid report."""
    path = job.folder / REPORT_NAME
    if path.is_file() and job.task["script"] and not is_new(job, path):
        return  # it came in the sandbox, so it describes some other run
    if not is_new(job, path):
        raise ValueError(f"The job did not write {REPORT_NAME}.")
    if path.stat().st_size <= job.task["max_log_kb"] * 1024:
        job.returned[f"logs/{REPORT_NAME}"] = path
    # cmsRun copies raw bytes from storage servers into its error messages.
    text = re.sub(
        r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", path.read_bytes().decode("utf-8-sig", errors="replace")
    )
    try:
        root = ElementTree.fromstring(text.strip())
        if root.tag != "FrameworkJobReport":
            raise ValueError(f"its top element is {root.tag}")
        _raise_first_error(root)
        _note_work(job, root)
        _note_outputs(job, root)
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"{REPORT_NAME} is not valid: {error}.") from None


def _raise_first_error(root: "ElementTree.Element") -> None:
    """As in WMCore, any error fails the job, and one with a code comes before one whose code is 0."""
    errors = [
        (int(error.get("ExitStatus", CMS_EXCEPTION)), error) for error in root.findall("FrameworkError")
    ]
    if errors:
        code, error = min(errors, key=lambda pair: pair[0] == 0)
        message = f"cmsRun failed: {error.get('Type', 'error')}\n{(error.text or '').strip()}"
        raise Failure(code or UNKNOWN_ERROR, message)


def _note_work(job: Job, root: "ElementTree.Element") -> None:
    # Parents and pile-up are listed as input files too.
    inputs = [
        file
        for file in root.findall("InputFile")
        if file.findtext("InputType", "primary").startswith("primary")
    ]
    if job.spec["first_event"] is not None:
        timed = root.find(".//Metric[@Name='NumberEvents']")
        written = [int(count.text or 0) for count in root.findall("File/TotalEvents")]
        job.report["events"] = max(written, default=None) if timed is None else int(timed.get("Value", "0"))
    # Scripts often bring an empty report only because one is required; that says nothing of their work.
    elif inputs or not job.task["script"]:
        job.report["events"] = sum(int(file.findtext("EventsRead") or 0) for file in inputs)
        job.report["lumis"] = _lumi_ranges(inputs)
        given = GivenFiles(job)
        job.report["inputs"] = [
            {
                "lfn": given.find(lfn, pfn) or lfn or pfn,
                "events": int(file.findtext("EventsRead") or 0),
                "lumis": _lumi_ranges([file]),
            }
            for file in inputs
            for lfn, pfn in [[(file.findtext(tag) or "").strip() for tag in ("LFN", "PFN")]]
        ]
    note_skipped(job, map(_spellings, root.iter("SkippedFile")), REPORT_NAME)


def _spellings(skipped: "ElementTree.Element") -> List[str]:
    """cmsRun writes the attributes Lfn and Pfn. A script may spell them as for an input file."""
    names = {child.tag.lower(): child.text or "" for child in skipped}
    names.update((key.lower(), value) for key, value in skipped.items())
    return [names.get(key, "").strip() for key in ("lfn", "pfn")]


def _note_outputs(job: Job, root: "ElementTree.Element") -> None:
    pset_hash = (root.findtext("Process/ParameterSetID") or "").strip()
    for name, file in _own_outputs(job, root).items():
        counts = [count for _, count in sorted(_lumis([file]).items())]
        job.written[name] = {
            "events": int(file.findtext("TotalEvents") or 0),
            "lumis": _lumi_ranges([file]),
            "lumi_events": [] if None in counts else counts,
            "module_label": _label(file),
        }
        # As in CRAB, the files of other modules, such as NanoAOD's, are published without a hash.
        if (file.findtext("OutputModuleClass") or "").strip() == "PoolOutputModule":
            job.written[name]["pset_hash"] = pset_hash if re.fullmatch("[0-9a-f]{32}", pset_hash) else None


def _own_outputs(job: Job, root: "ElementTree.Element") -> Dict[str, "ElementTree.Element"]:
    """Return the report's element for each output. A script may have moved the file from another folder."""
    files = {
        native(posixpath.normpath(re.sub("^file:", "", (file.findtext("PFN") or "").strip()))): file
        for file in root.findall("File")
    }
    moved = {posixpath.basename(path): path for path in files}
    found = {}
    for name in job.task["outputs"]:
        path = name if name in files else moved.get(posixpath.basename(name))
        if path is None:
            continue
        found[name] = files[path]
        for number in range(1, len(files)):
            further = files.get(continuation(path, number))
            if further is not None and _label(further) == _label(found[name]):
                found[continuation(name, number)] = further
                if continuation(name, number) not in job.task["outputs"]:
                    job.continuations[continuation(name, number)] = name
    return found


def _label(file: "ElementTree.Element") -> Optional[str]:
    return (file.findtext("ModuleLabel") or "").strip() or None


def _lumis(files: Sequence["ElementTree.Element"]) -> Dict[Tuple[int, int], Optional[int]]:
    """Return the events by run and lumi. Older releases do not count them."""
    return {
        (int(run.get("ID", "")), int(lumi.get("ID", ""))): int(count) if count.isdecimal() else None
        for file in files
        for run in file.findall("Runs/Run")
        for lumi in run.findall("LumiSection")
        for count in [lumi.get("NEvents", "")]
    }


def _lumi_ranges(files: Sequence["ElementTree.Element"]) -> Dict[int, List[List[int]]]:
    runs: Dict[int, List[List[int]]] = {}
    for run_number, number in sorted(_lumis(files)):
        ranges = runs.setdefault(run_number, [])
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return runs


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
