"""Builds one job's rows for crabserver's `filemetadata` table."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from plugins.crabserver.clients import Parameters
from worker.api import (
    FileKind,
    InputFile,
    JobSpec,
    LumiRanges,
    OutputFile,
    Refuse,
    Succeeded,
    TaskRequest,
    lumis,
    outputs,
    replace,
    work,
)

NO_DATASET = f"/FakeDataset/fakefile-FakePublish-{outputs.NO_HASH}/USER"
MAX_LUMIS = 200_000
"""The limit for one output, and for all inputs of a job together. crabserver wants each lumi listed."""
MAX_BYTES = 10**11 - 1

_TYPES = {FileKind.EDM: "EDM", FileKind.TFILE: "TFILE", FileKind.OTHER: "FAKE", FileKind.LOG: "LOG"}
_LFN = re.compile(r"(/[A-Za-z0-9._-]+)+")
_SITE = re.compile(r"T[0-3]_[A-Z]{2}(_[A-Za-z0-9]{1,30}){1,3}")


class TooLarge(Exception):
    """More than crabserver can keep. The message is for the user."""


def check_split(request: TaskRequest, input_: work.Input, jobs: Sequence[JobSpec]) -> None:
    """Refuse jobs whose lumis crabserver could not record, before they have run."""
    records_generated = request.output.transfer_outputs and request.payload.edm_output_files
    for spec in (spec for spec in jobs if spec.keep_outputs):
        given = input_.given(spec)
        count = sum(lumis.count(its) for its in given.values() if its != work.WHOLE)
        generates = work.GENERATED in given
        if count > MAX_LUMIS and (records_generated or not generates):
            raise Refuse(
                f"Job {spec.id} would have {count:,} lumis, and crabserver records at most {MAX_LUMIS:,} for "
                f"a job. Lower Data.unitsPerJob{', or raise JobType.eventsPerLumi' * generates}.",
                "too_many_lumis",
            )


def inputs_of(job: Succeeded, given: work.Work, read: work.Work) -> Sequence[InputFile]:
    """Return the files that the ledger credits to the job. The client takes each of their lumis as done."""
    listed: dict[str, list[InputFile]] = {}
    for file in job.report.inputs:
        listed.setdefault(file.lfn, []).append(file)
    unfinished = work.lumis_of(work.without(given, read))
    files = []
    for source, credited in read.items():
        if source.file:
            own = listed.pop(source.file, [])
            # If no catalogue knows the file's lumis, use those that the job reports.
            done = lumis.union(file.lumis for file in own) if credited == work.WHOLE else credited
            events = sum(file.events for file in own)
            files.append(InputFile(lfn=source.file, events=events, lumis=lumis.difference(done, unfinished)))
    if not files:
        # `crab report` breaks on a finished job without a row.
        has_input = any(source.file for source in given)
        return [InputFile(lfn=_input_name(""))] if has_input and not job.report.outputs else []
    # Totals that are known only for the whole job go to its first file. The client just adds them up.
    first = files[0]
    if not any(file.events for file in files):
        first = replace(first, events=max(job.attempt.events or 0, 0))
    if all(credited == work.WHOLE for credited in read.values()) and not any(file.lumis for file in files):
        first = replace(first, lumis=lumis.difference(lumis.union([job.report.lumis or {}]), unfinished))
    files[0] = first
    if sum(lumis.count(file.lumis) for file in files) > MAX_LUMIS:
        raise TooLarge(f"the job has read more than {MAX_LUMIS:,} lumis")
    return [replace(f, lfn=_input_name(f.lfn), events=min(f.events, outputs.MAX_EVENTS)) for f in files]


def _input_name(name: str) -> str:
    """Return the name if it is an LFN. Otherwise make one up in CRAB's folder for invalid names."""
    if _LFN.fullmatch(name) and len(name) < outputs.MAX_LENGTH - 20:
        return name
    digest = hashlib.sha1(name.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return f"/store/user/dummy/InvalidLFN/{digest}"


def input_row(request: TaskRequest, job_id: str, file: InputFile) -> Parameters:
    """Return an input's row. Several jobs may read one file, so the job's id is appended to its name."""
    return {
        **_common_columns(request, job_id),
        "outtype": "POOLIN",
        "outlfn": f"{file.lfn}_{job_id}",
        "events": file.events,
        **_lumi_lists(file.lumis, ()),
    }


def output_row(request: TaskRequest, job_id: str, file: OutputFile, dataset: str | None) -> Parameters:
    done = lumis.union([file.lumis])
    if file.size > MAX_BYTES or lumis.count(done) > MAX_LUMIS:
        raise TooLarge(f"{file.lfn.rpartition('/')[2]} has 100 GB, or more than {MAX_LUMIS:,} lumis")
    row = {
        **_common_columns(request, job_id),
        "outtype": _TYPES[file.kind],
        "outlfn": file.lfn,
        "outsize": file.size,
        "events": file.events,
        "checksumadler32": file.adler32,
        "checksumcksum": file.cksum,
        "publishdataname": f"{outputs.tag_of(request)}-{file.pset_hash or outputs.NO_HASH}",
        "outdatasetname": dataset or NO_DATASET,
        **_lumi_lists(done, file.lumi_events),
    }
    if file.temporary_lfn:
        row["directstageout"] = 0
        if _SITE.fullmatch(file.site):
            row["outtmplocation"] = file.site
    return row


def _common_columns(request: TaskRequest, job_id: str) -> Parameters:
    """Return what all rows of a job share, with a value for every parameter that crabserver requires."""
    return {
        "taskname": request.name,
        "jobid": job_id,
        "appver": request.payload.release or "CMSSW_none",
        "acquisitionera": "null",
        "publishdataname": f"{outputs.tag_of(request)}-{outputs.NO_HASH}",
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
