"""Turns input that no accepted attempt has read into further jobs, or into the request of a recovery task."""

from collections.abc import Iterator, Mapping
from itertools import count

from worker.errors import Refuse
from worker.model import work as works
from worker.model.base import replace
from worker.model.dataset import DATASET
from worker.model.jobs import JobSpec
from worker.model.ledger import Evidence, Ledger, described
from worker.model.lumis import Selection
from worker.model.request import DataRequest, TaskRequest
from worker.model.work import Work


def jobs_for(task: Evidence, work: Mapping[str, Work], keeping_ids: set[str]) -> list[tuple[str, JobSpec]]:
    """Return (old job id, new job) for the missing work, which `work` has by the id of the old job.

    A job in `keeping_ids` runs again itself, so that its new output takes the old one's place. The work of
    any other goes to a job with a new id, whose output stands beside the old one.
    """
    numbers = {stage: count(highest + 1) for stage, highest in highest_numbers(task).items()}
    planned = []
    for job_id, part in work.items():
        old = task.specs[job_id]
        stage, dash, _ = job_id.rpartition("-")
        for index, spec in enumerate(task.input.jobs_for(old, part)):
            if index or job_id not in keeping_ids:
                new_id = f"{stage}{dash}{next(numbers[stage])}"
                spec = replace(spec, id=new_id, rest_of=old.rest_of or job_id)
            # Without ramp_down_s, or this job too could stop early and leave input unread.
            planned.append((job_id, replace(spec, ramp_down_s=None)))
    return planned


def highest_numbers(task: Evidence) -> dict[str, int]:
    """Return the highest job number of each stage. No id is used twice: programs take seeds from it."""
    highest = {"": task.request.ids_above}
    for job_id in task.jobs:
        stage, _, number = job_id.rpartition("-")
        highest[stage] = max(highest.get(stage, 0), int(number))
    return highest


def request_for_missing(ledger: Ledger) -> TaskRequest:
    """Describe what is missing by a lumi mask and a list of files if possible, or else list the jobs."""
    task = ledger.tasks[0]
    excluded = {
        *task.request.excluded,
        *(file.lfn for file in task.input.dataset.excluded),
        *ledger.to_exclude,
    }
    request = replace(
        task.request, data=replace(task.request.data, exclude_files=()), excluded=tuple(sorted(excluded))
    )
    if ledger.to_exclude and not ledger.missing:
        return replace(request, data=DataRequest(), jobs=(), dataset=None)
    if not task.specs or (works.GENERATED in ledger.missing and not task.accepted):
        return request
    for data in _selections(task, ledger.missing):
        selected = task.input.under(Selection(data.lumi_mask, data.run_ranges))
        named = {*(data.user_files or task.input.files)} - excluded
        if {s: lumis for s, lumis in selected.items() if s.file in named} == ledger.missing:
            return replace(request, data=data)
    if not (jobs := _listed_jobs(ledger, task)):
        raise Refuse(f"No job can read what is missing: {described(ledger.missing)}.")
    return replace(
        request,
        jobs=jobs,
        dataset=task.record.artifacts.get(DATASET, request.dataset),
        ids_above=highest_numbers(task)[""],
    )


def _selections(task: Evidence, missing: Work) -> Iterator[DataRequest]:
    data = replace(task.request.data, total_units=0, exclude_files=())
    by_file = data.splitting.lower() in ("filebased", "merge")
    if task.request.jobs or any(source.job or not source.file for source in missing):
        return
    files, mask = tuple(works.files_of(missing)), works.lumis_of(missing)
    if by_file:
        yield replace(data, user_files=files)
    if data.splits_by_lumi and mask:
        yield replace(data, lumi_mask=mask, run_ranges=())
    if (by_file or data.splits_by_lumi) and mask:
        yield replace(data, lumi_mask=mask, run_ranges=(), user_files=files)


def _listed_jobs(ledger: Ledger, task: Evidence) -> tuple[JobSpec, ...]:
    """Keep the job numbers: after a new split, PrivateMC jobs would repeat the seeds of finished ones."""
    owed = ledger.owed(task)
    planned = [replace(spec, retries=None) for _, spec in jobs_for(task, owed, owed.keys() - task.accepted)]
    number = max([highest_numbers(task)[""], *(int(spec.id) for spec in planned if spec.id.isdecimal())])
    for source, lumis in works.without(ledger.missing, works.total(owed.values())).items():
        if (file := task.input.files.get(source.file)) and file.sites != ():
            number += 1
            whole = JobSpec(id=str(number), files=(file.lfn,), parents=file.parents, sites=file.sites)
            planned += task.input.jobs_for(whole, {source: lumis})
    return tuple(planned)
