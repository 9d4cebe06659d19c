"""Which lumis and files a task has processed, and which it has not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from worker.contracts.artifacts import Artifacts
from worker.errors import Refuse
from worker.model.base import LumiRanges
from worker.model.dataset import DATASET, DataFile, Dataset
from worker.model.history import JobHistory
from worker.model.jobs import JobSpec, JobState, Plan
from worker.model.lumis import EVENTS_PER_LUMI, Selection, difference, intersection, union
from worker.model.record import Record
from worker.model.request import DataRequest, TaskRequest
from worker.store.job_reports import with_all_lumis


@dataclass(frozen=True)
class LumiReport:
    processed: LumiRanges
    missing: LumiRanges | None
    """None if nobody knows which lumis the input has."""
    missing_files: list[str]
    events: int
    """As far as the finished jobs say."""
    jobs: int
    finished_jobs: int


def specs_of(jobs: Iterable[JobHistory], artifacts: Artifacts) -> dict[str, JobSpec]:
    """Return the work of at least these jobs, by id."""
    plans = {job.round.plan for job in jobs}
    return {spec.id: spec for plan in plans for spec in artifacts.load(plan, Plan).jobs}


def finished_lumis(job: JobHistory, given: LumiRanges) -> LumiRanges:
    """A finished job that says nothing has done all it was given. Any other job's output is lost."""
    if job.state is not JobState.FINISHED:
        return {}
    said = job.last_attempt.lumis if job.last_attempt else None
    return given if said is None else intersection(given, union([said]))


def lumi_report(
    request: TaskRequest,
    record: Record,
    histories: Mapping[str, JobHistory],
    artifacts: Artifacts,
    *,
    only_failed: bool = False,
) -> LumiReport:
    """With `only_failed`, what is missing is the work of the failed jobs, and not that of running ones."""
    if request.jobs:
        raise Refuse(f"{record.name} was not split by files, lumis or events, so there is nothing to report.")
    if not histories:
        raise Refuse(f"{record.name} is {record.status} and has no jobs to report on.")
    histories = with_all_lumis(histories, artifacts)
    specs = specs_of(histories.values(), artifacts)
    # Probes keep no output, and the work of an excused job has gone to others.
    jobs = [job for job in histories.values() if specs[job.id].keep_outputs and job.id not in record.excused]
    finished = [job for job in jobs if job.state is JobState.FINISHED]
    unfinished = [job for job in jobs if job.state is not JobState.FINISHED]
    attempts = [job.last_attempt for job in finished if job.last_attempt]
    ref = record.artifacts.get(DATASET)
    dataset = artifacts.load(ref, Dataset) if ref else Dataset()
    whole_input = ref and not (request.data.total_units > 0 and jobs)

    missing = None
    lacking = [job for job in unfinished if job.state is JobState.FAILED] if only_failed else unfinished
    missing_files = {name for job in lacking for name in specs[job.id].files if ref}
    if whole_input and not only_failed:
        missing_files.update(file.lfn for file in dataset.files if file.sites == () and not file.lumis)
    if dataset.lumis_known:
        files = {file.lfn: file for file in dataset.files}
        given = {job.id: _given_lumis(specs[job.id], files, request.data) for job in jobs}
        selection = Selection(request.data.lumi_mask, request.data.run_ranges)
        wanted = (
            selection.of(union(file.lumis for file in dataset.files))
            if whole_input
            else union(given.values())
        )
        # FileBased may give the parts of one lumi to two jobs. It is processed when both have finished.
        processed = difference(
            union(finished_lumis(job, given[job.id]) for job in finished),
            union(given[job.id] for job in unfinished),
        )
        missing = union(given[job.id] for job in lacking) if only_failed else difference(wanted, processed)
        missing_files.update(file.lfn for file in dataset.files if intersection(file.lumis, missing))
    else:
        processed = union(attempt.lumis or {} for attempt in attempts)
    return LumiReport(
        processed=processed,
        missing=missing,
        missing_files=sorted(missing_files),
        events=sum(attempt.events or 0 for attempt in attempts),
        jobs=len(jobs),
        finished_jobs=len(finished),
    )


def _given_lumis(spec: JobSpec, files: Mapping[str, DataFile], data: DataRequest) -> LumiRanges:
    if spec.first_run is not None and spec.first_lumi is not None and spec.events:
        more = (spec.events - 1) // (data.events_per_lumi or EVENTS_PER_LUMI)
        return {spec.first_run: [(spec.first_lumi, spec.first_lumi + more)]}
    return spec.lumis or union(files[name].lumis for name in spec.files if name in files)
