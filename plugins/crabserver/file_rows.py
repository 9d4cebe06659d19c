"""The rows of crabserver's table of files that stand for one job."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from plugins.crabserver.rest import Parameters
from worker.api import (
    FileKind,
    InputFile,
    JobSpec,
    LumiRanges,
    OutputFile,
    Succeeded,
    TaskRequest,
    lumis,
    replace,
)
from worker.model.lfn import MAX_LENGTH
from worker.model.output_datasets import NO_HASH, tag_of
from worker.model.reported_files import MAX_EVENTS

NO_DATASET = f"/FakeDataset/fakefile-FakePublish-{NO_HASH}/USER"
MAX_LUMIS = 200_000
"""Of one output, or of all inputs of a job. The server wants them listed one by one."""
MAX_BYTES = 10**11 - 1
_OWN_INPUTS = 100
"""A script may read more files than it was given. Beyond this many, they share a row."""

_TYPES = {FileKind.EDM: "EDM", FileKind.TFILE: "TFILE", FileKind.OTHER: "FAKE", FileKind.LOG: "LOG"}
_LFN = re.compile(r"(/[A-Za-z0-9._-]+)+")
_SITE = re.compile(r"T[0-3]_[A-Z]{2}(_[A-Za-z0-9]{1,30}){1,3}")


class TooLarge(Exception):
    """More than crabserver can keep. The message is for the user."""


def inputs_of(job: Succeeded, spec: JobSpec) -> Sequence[InputFile]:
    """Never none for a job that had input: `crab report` breaks on a finished job without a row."""
    given = spec.files if spec.first_event is None else ()
    files = list(job.report.inputs or (InputFile(lfn=name) for name in given))
    if files and not any(file.events or file.lumis for file in files):
        # Only totals are known, and the client only adds up.
        done = spec.lumis if job.report.lumis is None else job.report.lumis
        events = min(max(job.attempt.events or 0, 0), MAX_EVENTS)
        files[0] = replace(files[0], events=events, lumis=done)
    known, room = set(given), len(given) + _OWN_INPUTS
    by_name: dict[str, list[InputFile]] = {}
    for file in files:
        name = _input_name(file.lfn, known)
        if name not in by_name and len(by_name) >= room:
            name = _input_name("", known)
        by_name.setdefault(name, []).append(file)
    return [
        InputFile(
            lfn=name,
            events=min(sum(file.events for file in same), MAX_EVENTS),
            lumis=lumis.union(file.lumis for file in same),
        )
        for name, same in by_name.items()
    ]


def _input_name(name: str, given: set[str]) -> str:
    """What is no LFN, or none that we gave the job, gets a made-up one in the place that CRAB has for it."""
    if name in given and _LFN.fullmatch(name) and len(name) < MAX_LENGTH - 20:
        return name
    digest = hashlib.sha1(name.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return f"/store/user/dummy/InvalidLFN/{digest}"


def input_row(request: TaskRequest, job_id: str, file: InputFile) -> Parameters:
    """Several jobs may read one file, so its name gets the job's id."""
    return {
        **_of_the_job(request, job_id),
        "outtype": "POOLIN",
        "outlfn": f"{file.lfn}_{job_id}",
        "events": file.events,
        **_lumi_lists(file.lumis, ()),
    }


def output_row(request: TaskRequest, job_id: str, file: OutputFile, dataset: str | None) -> Parameters:
    done = lumis.union([file.lumis])
    if file.size > MAX_BYTES or lumis.count(done) > MAX_LUMIS:
        raise TooLarge(f"it keeps none for a file of 100 GB, or of more than {MAX_LUMIS:,} lumis")
    row = {
        **_of_the_job(request, job_id),
        "outtype": _TYPES[file.kind],
        "outlfn": file.lfn,
        "outsize": file.size,
        "events": file.events,
        "checksumadler32": file.adler32,
        "checksumcksum": file.cksum,
        "publishdataname": f"{tag_of(request)}-{file.pset_hash or NO_HASH}",
        "outdatasetname": dataset or NO_DATASET,
        **_lumi_lists(done, file.lumi_events),
    }
    if file.temporary_lfn:
        row["directstageout"] = 0
        if _SITE.fullmatch(file.site):
            row["outtmplocation"] = file.site
    return row


def _of_the_job(request: TaskRequest, job_id: str) -> Parameters:
    """Has a value for all that the server insists on."""
    return {
        "taskname": request.name,
        "jobid": job_id,
        "appver": request.payload.release or "CMSSW_none",
        "acquisitionera": "null",
        "publishdataname": f"{tag_of(request)}-{NO_HASH}",
        "outdatasetname": NO_DATASET,
        "outlocation": str(request.output.destination),
        "outtmplocation": str(request.output.destination),
        "directstageout": 1,
        "outsize": 0,
        "checksumadler32": "0",
        "checksumcksum": 0,
        "checksummd5": "0",
    }


def _lumi_lists(runs: LumiRanges, events: Sequence[int]) -> Parameters:
    counts = iter(events)

    def listed(ranges: Sequence[tuple[int, int]]) -> Iterator[str]:
        for first, last in ranges:
            for lumi in range(first, last + 1):
                yield f"{lumi}:{next(counts)}" if events else str(lumi)

    return {
        "outfileruns": [str(run) for run in runs],
        "outfilelumis": [",".join(listed(ranges)) for ranges in runs.values()],
    }
