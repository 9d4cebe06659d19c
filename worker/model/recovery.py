"""The request of a recovery: a task that is given exactly what another has left missing."""

from collections.abc import Iterator

from worker.errors import Refuse
from worker.model import work as works
from worker.model.base import replace
from worker.model.dataset import DATASET
from worker.model.gaps import highest_numbers, jobs_for
from worker.model.jobs import JobSpec
from worker.model.ledger import Evidence, Ledger, described
from worker.model.lumis import Selection
from worker.model.request import DataRequest, TaskRequest
from worker.model.work import Work


def request_for_missing(ledger: Ledger) -> TaskRequest:
    """Describe what is missing by a lumi mask and a list of files if possible, or else list the jobs."""
    task = ledger.tasks[0]
    request = task.request
    if not task.specs or (works.GENERATED in ledger.missing and not task.accepted):
        return request
    for data in _selections(task, ledger.missing):
        selected = task.input.under(Selection(data.lumi_mask, data.run_ranges))
        named = {*data.user_files}
        if {s: lumis for s, lumis in selected.items() if not named or s.file in named} == ledger.missing:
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
    data = replace(task.request.data, total_units=0)
    by_file = data.splitting.lower() == "filebased"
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
