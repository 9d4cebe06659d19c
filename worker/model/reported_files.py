"""Which files a job's report may list. Plugins check this before they register any."""

import posixpath
import re

from worker.errors import Refuse, quoted
from worker.model import lumis
from worker.model.base import LumiRanges
from worker.model.job_report import FileKind, JobReport, OutputFile
from worker.model.lfn import MAX_LENGTH, first_file, job_files, job_folder, task_folder
from worker.model.request import Payload, TaskRequest

MAX_EVENTS = 10**11 - 1
"""The most events in one file that CMS's databases can store."""


def keepers_artifact(round_: int) -> str:
    """Return the key in `record.artifacts` of a round's map from execution site to temporary site."""
    return f"temporary_sites.{round_}"


def output_kinds(payload: Payload) -> dict[str, FileKind]:
    """By the name that the program writes. A name that is in two lists counts as CRAB counts it."""
    lists = (
        (FileKind.OTHER, payload.output_files),
        (FileKind.TFILE, payload.tfile_output_files),
        (FileKind.EDM, payload.edm_output_files),
    )
    return {posixpath.normpath(name): kind for kind, names in lists for name in names}


def report_fault(request: TaskRequest, job_id: str, report: JobReport) -> str | None:
    """Say why a report's files must not be registered. Their sites and temporary names are not checked."""
    kinds = output_kinds(request.payload)
    own = {
        name: kinds[declared] if declared else FileKind.LOG
        for name, declared in job_files(request, job_id).items()
    }
    seen = set()
    for file in report.outputs:
        name = name_in_folder(request, job_id, file.lfn)
        if name in seen or own.get(first_file(request, job_id, name) or "") is not file.kind:
            return (
                f"The job's report lists {quoted(file.lfn, 500)}, which is not one of its {file.kind} files."
            )
        seen.add(name)
        if field := _malformed_field(file):
            return f"The job's report has a malformed {field} for {file.lfn}."
    if not all(0 <= file.events <= MAX_EVENTS and _are_lumis(file.lumis) for file in report.inputs):
        return "The job's report has malformed events or lumis for an input file."
    if not _are_lumis(report.lumis or {}):
        return "The job's report has malformed lumis."
    return None


def name_in_folder(request: TaskRequest, job_id: str, lfn: str) -> str:
    """Return a file's name within its job's folder, or "" if the LFN lies elsewhere.

    The subfolder that a rerun may have for its round is left out.
    """
    try:
        folder = f"{task_folder(request, ())}/{job_folder(job_id)}/"
    except Refuse:
        return ""
    inside = request.output.destination and lfn.startswith(folder) and len(lfn) <= MAX_LENGTH
    name = lfn[len(folder) :] if inside else ""
    return name if first_file(request, job_id, name) else re.sub("^round[0-9]{1,6}/", "", name)


def _malformed_field(file: OutputFile) -> str | None:
    sound = {
        "size": 0 <= file.size < 2**63,
        "adler32": re.fullmatch("[0-9a-f]{8}", file.adler32),
        "cksum": 0 <= file.cksum < 2**32,
        "events": 0 <= file.events <= MAX_EVENTS,
        "lumis": _are_lumis(file.lumis),
        "lumi_events": not file.lumi_events
        or (len(file.lumi_events) == lumis.count(lumis.union([file.lumis])) and min(file.lumi_events) >= 0),
        "pset_hash": file.pset_hash is None or re.fullmatch("[0-9a-f]{32}", file.pset_hash),
        "module_label": file.module_label is None or re.fullmatch(r"\w{1,100}", file.module_label, re.ASCII),
    }
    return next((field for field, good in sound.items() if not good), None)


def _are_lumis(runs: LumiRanges) -> bool:
    return all(
        0 <= run <= lumis.MAX_NUMBER and all(0 <= first <= last <= lumis.MAX_NUMBER for first, last in ranges)
        for run, ranges in runs.items()
    )
