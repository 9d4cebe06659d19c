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
    Refuse,
    Succeeded,
    TaskRequest,
    lumis,
    replace,
)
from worker.model.lfn import MAX_LENGTH
from worker.model.output_datasets import NO_HASH, tag_of
from worker.model.reported_files import MAX_EVENTS
from worker.model.work import GENERATED, WHOLE, Input, Work, lumis_of, without

NO_DATASET = f"/FakeDataset/fakefile-FakePublish-{NO_HASH}/USER"
MAX_LUMIS = 200_000
"""Of one output, or of all inputs of a job. The server wants them listed one by one."""
MAX_BYTES = 10**11 - 1

_TYPES = {FileKind.EDM: "EDM", FileKind.TFILE: "TFILE", FileKind.OTHER: "FAKE", FileKind.LOG: "LOG"}
_LFN = re.compile(r"(/[A-Za-z0-9._-]+)+")
_SITE = re.compile(r"T[0-3]_[A-Z]{2}(_[A-Za-z0-9]{1,30}){1,3}")


class TooLarge(Exception):
    """More than crabserver can keep. The message is for the user."""


def check_split(request: TaskRequest, input_: Input, jobs: Sequence[JobSpec]) -> None:
    """Refuse jobs whose lumis crabserver could not record, before they have run."""
    records_generated = request.output.transfer_outputs and request.payload.edm_output_files
    for spec in (spec for spec in jobs if spec.keep_outputs):
        given = input_.given(spec)
        count = sum(lumis.count(its) for its in given.values() if its != WHOLE)
        if count > MAX_LUMIS and (records_generated or GENERATED not in given):
            raise Refuse(
                f"Job {spec.id} would have {count:,} lumis, and crabserver records at most {MAX_LUMIS:,} for "
                f"a job. Lower Data.unitsPerJob{', or raise JobType.eventsPerLumi' * (GENERATED in given)}.",
                "too_many_lumis",
            )


def inputs_of(job: Succeeded, given: Work, read: Work) -> Sequence[InputFile]:
    """Return the files that the ledger credits to the job. The client takes each of their lumis as done."""
    listed: dict[str, list[InputFile]] = {}
    for file in job.report.inputs:
        listed.setdefault(file.lfn, []).append(file)
    unfinished = lumis_of(without(given, read))
    files = []
    for source, credited in read.items():
        if source.file:
            own = listed.pop(source.file, [])
            # Where no catalogue knows a file's lumis, there is only the job's word.
            done = lumis.union(file.lumis for file in own) if credited == WHOLE else credited
            events = sum(file.events for file in own)
            files.append(InputFile(lfn=source.file, events=events, lumis=lumis.difference(done, unfinished)))
    if not files:
        # `crab report` breaks on a finished job without a row.
        has_input = any(source.file for source in given)
        return [InputFile(lfn=_input_name(""))] if has_input and not job.report.outputs else []
    # What is known only of the whole job goes to its first file, since the client only adds up.
    first = files[0]
    if not any(file.events for file in files):
        first = replace(first, events=max(job.attempt.events or 0, 0))
    if all(credited == WHOLE for credited in read.values()) and not any(file.lumis for file in files):
        first = replace(first, lumis=lumis.difference(lumis.union([job.report.lumis or {}]), unfinished))
    files[0] = first
    if sum(lumis.count(file.lumis) for file in files) > MAX_LUMIS:
        raise TooLarge(f"the job has read more than {MAX_LUMIS:,} lumis")
    return [replace(f, lfn=_input_name(f.lfn), events=min(f.events, MAX_EVENTS)) for f in files]


def _input_name(name: str) -> str:
    """What is no LFN gets a made-up one in the place that CRAB has for it."""
    if _LFN.fullmatch(name) and len(name) < MAX_LENGTH - 20:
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
        raise TooLarge(f"{file.lfn.rpartition('/')[2]} has 100 GB, or more than {MAX_LUMIS:,} lumis")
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
