"""Reads the report that cmsRun writes."""

import posixpath
import re
from typing import Dict, List, Optional, Sequence, Tuple
from xml.etree import ElementTree

from .earlier_files import is_new
from .failure import CMS_EXCEPTION, UNKNOWN_ERROR, Failure
from .inputs import GivenFiles, note_skipped
from .job import Job
from .outputs import continuation
from .text import native

REPORT_NAME = "FrameworkJobReport.xml"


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
    text = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", path.read_text("utf-8-sig", errors="replace"))
    try:
        root = ElementTree.fromstring(text.strip())
        if root.tag != "FrameworkJobReport":
            raise ValueError(f"its top element is {root.tag}")
        _raise_first_error(root)
        _note_work(job, root)
        _note_outputs(job, root)
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"{REPORT_NAME} is not valid: {error}.") from None


def _raise_first_error(root: ElementTree.Element) -> None:
    """As in WMCore, any error fails the job, and one with a code comes before one whose code is 0."""
    errors = [
        (int(error.get("ExitStatus", CMS_EXCEPTION)), error) for error in root.findall("FrameworkError")
    ]
    if errors:
        code, error = min(errors, key=lambda pair: pair[0] == 0)
        message = f"cmsRun failed: {error.get('Type', 'error')}\n{(error.text or '').strip()}"
        raise Failure(code or UNKNOWN_ERROR, message)


def _note_work(job: Job, root: ElementTree.Element) -> None:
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


def _spellings(skipped: ElementTree.Element) -> List[str]:
    """cmsRun writes the attributes Lfn and Pfn. A script may spell them as for an input file."""
    names = {child.tag.lower(): child.text or "" for child in skipped}
    names.update((key.lower(), value) for key, value in skipped.items())
    return [names.get(key, "").strip() for key in ("lfn", "pfn")]


def _note_outputs(job: Job, root: ElementTree.Element) -> None:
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


def _own_outputs(job: Job, root: ElementTree.Element) -> Dict[str, ElementTree.Element]:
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


def _label(file: ElementTree.Element) -> Optional[str]:
    return (file.findtext("ModuleLabel") or "").strip() or None


def _lumis(files: Sequence[ElementTree.Element]) -> Dict[Tuple[int, int], Optional[int]]:
    """Return the events by run and lumi. Older releases do not count them."""
    return {
        (int(run.get("ID", "")), int(lumi.get("ID", ""))): int(count) if count.isdecimal() else None
        for file in files
        for run in file.findall("Runs/Run")
        for lumi in run.findall("LumiSection")
        for count in [lumi.get("NEvents", "")]
    }


def _lumi_ranges(files: Sequence[ElementTree.Element]) -> Dict[int, List[List[int]]]:
    runs: Dict[int, List[List[int]]] = {}
    for run_number, number in sorted(_lumis(files)):
        ranges = runs.setdefault(run_number, [])
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return runs
