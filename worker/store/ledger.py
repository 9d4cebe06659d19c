"""Reads what the ledger is derived from: a task's record, its plans, and its jobs' reports."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from worker.contracts.services import Services
from worker.contracts.storage import Artifacts
from worker.errors import Refuse
from worker.model import work as works
from worker.model.bulk import in_bulk
from worker.model.chain import can_be_merged, round_input, with_present_input
from worker.model.dataset import DATASET, Dataset
from worker.model.history import JobHistory, job_histories
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt, JobState
from worker.model.ledger import Evidence, Ledger
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.model.work import Input
from worker.store.campaigns import Campaigns
from worker.store.chains import merge_of
from worker.store.recoveries import has_taken_over, recoveries_of, with_recoveries
from worker.store.results import DamagedResult, noticing_loss, report_of
from worker.store.task_jobs import TaskJobs

_READERS = 8
"""A remote artifact store takes far longer to answer than a report takes to parse."""


def ledger_of(services: Services, name: str, *, in_brief: bool = False) -> Ledger:
    """Return the ledger of a task and its recoveries.

    `in_brief` saves memory for a large task. It tells what is missing or doubled just the same, but leaves
    out the jobs that have simply done their work. So it cannot list outputs, or plan jobs.
    """
    tasks = [_stored_evidence(services, name, in_brief)]
    for recovery in recoveries_of(services.store, tasks[0].record):
        if not has_taken_over(recovery):
            break
        tasks.append(_stored_evidence(services, recovery.name, in_brief))
    last = tasks[-1].record.recovered_as
    if first := source_of(services, tasks[0].request):
        source = ledger_of(services, first.name)
        is_replaced = _is_replaced(services, tasks[0])
        tasks = [
            dataclasses.replace(_compared(services, task, source), source_is_replaced=is_replaced)
            for task in tasks
        ]
    return Ledger(tasks, deleted=last if last and not services.store.get(last) else None)


def source_of(services: Services, reader: TaskRequest) -> Record | None:
    """Return the task whose outputs a task reads: its Data.inputTask, or the merge of that.

    With Data.partialDataset, the unmerged files are read if no merge will start.
    """
    first = services.store.get(reader.data.input_task) if reader.data.input_task else None
    if not first or first.user != reader.user.name:
        return None
    merge = None if reader.payload.merge else merge_of(services.store, first)
    if merge and reader.data.partial_dataset and not merge.rounds:
        is_running = not all(task.ended for task in with_recoveries(services.store, first))
        if merge.ended or is_running or not can_be_merged(ledger_of(services, first.name)):
            return first
    return merge or first


def _is_replaced(services: Services, reader: Evidence) -> bool:
    """Whoever names a task that has been replaced already means that one. So does a merge."""
    store, request = services.store, reader.request
    first = None if request.payload.merge else store.get(request.data.input_task or "")
    if not (entry := first and Campaigns(services.redis, store).successor(first)):
        return False
    successor = store.get(entry.task) if entry.task else None
    return not successor or successor.created >= with_recoveries(store, reader.record)[0].created


def _compared(services: Services, task: Evidence, source: Ledger) -> Evidence:
    if not task.request.data.input_task:  # a recovery that only excludes files
        return task
    artifacts, stored = services.artifacts.of(task.record.name), task.record.artifacts
    keys = {round_.number: round_input(round_.number) for round_ in task.record.rounds}
    had = {number: artifacts.load(stored[key], Dataset) for number, key in keys.items() if key in stored}
    return with_present_input(task, source, had)


def _stored_evidence(services: Services, name: str, in_brief: bool) -> Evidence:
    # Each job of a chained task must be compared with its input as that is now.
    record = services.store.require(name) if in_brief else None
    if record and record.is_large and record.shows_jobs and not record.input_task:
        return _brief_evidence(services, record)
    record, nodes = services.store.snapshot(name)
    jobs = job_histories(record, nodes)
    return evidence_of(record, services.store.request(name), jobs, services.artifacts.of(name))


def _brief_evidence(services: Services, record: Record) -> Evidence:
    request, artifacts = services.store.request(record.name), services.artifacts.of(record.name)
    evidence = partial(_evidence, record, request, artifacts, input_of(record, request, artifacts))
    others, settled, settled_jobs = dict[str, JobHistory](), list[works.Work](), 0
    for jobs in TaskJobs(services.store, record).in_batches():
        accepted = evidence(jobs).accepted
        read = {job_id: attempt.read for job_id, attempt in accepted.items() if attempt.is_settled}
        accepted.clear()  # they and their evidence refer to each other, and would stay in memory
        others |= {job_id: job for job_id, job in jobs.items() if job_id not in read}
        settled += [works.total(read.values()), works.repeated(read.values())]
        settled_jobs += len(read)
    return dataclasses.replace(
        evidence(others), settled=settled, settled_jobs=settled_jobs
    ).without_miscounted()


def evidence_of(
    record: Record, request: TaskRequest, jobs: Mapping[str, JobHistory], artifacts: Artifacts
) -> Evidence:
    """Return one task's part of a ledger."""
    if ran_elsewhere(record):
        raise Refuse(
            f"{record.name} ran in a DAG whose results we cannot read, so what it lacks is not known."
        )
    return _evidence(
        record, request, artifacts, input_of(record, request, artifacts), jobs
    ).without_miscounted()


@in_bulk()
def _evidence(
    record: Record, request: TaskRequest, artifacts: Artifacts, input_: Input, jobs: Mapping[str, JobHistory]
) -> Evidence:
    plans = {
        ref: {spec.id: spec for spec in artifacts.plan(ref, jobs).jobs}
        for ref in {round_.plan for round_ in record.rounds}
    }
    specs = {job.id: plans[job.round.plan][job.id] for job in jobs.values()}
    kept = [job for job in jobs.values() if specs[job.id].keep_outputs]
    finished = [job for job in jobs.values() if job.state is JobState.FINISHED]

    def reports(start: int) -> dict[str, JobReport | str]:
        return {job.id: accepted_report(artifacts, job.last_attempt) for job in finished[start::_READERS]}

    with ThreadPoolExecutor(_READERS) as readers:
        shares = readers.map(reports, range(min(_READERS, len(finished))))
        said = {job_id: report for share in shares for job_id, report in share.items()}
    by_id = {job.id: said[job.id] for job in finished}
    return Evidence(
        record=record,
        request=request,
        jobs=jobs,
        input=input_,
        specs={job.id: specs[job.id] for job in kept},
        probe_specs={job_id: spec for job_id, spec in specs.items() if not spec.keep_outputs},
        first_specs={job.id: plans[job.parts[0][0].plan][job.id] for job in kept},
        reports={job_id: report for job_id, report in by_id.items() if isinstance(report, JobReport)},
        lost={job.id: why for job in kept if isinstance(why := by_id.get(job.id), str)},
    )


def input_of(record: Record, request: TaskRequest, artifacts: Artifacts) -> Input:
    """Return a task's `work.Input`, which says what each job was given and what it has read."""
    dataset = record.artifacts.get(DATASET, request.dataset)
    return Input(request, artifacts.load(dataset, Dataset) if dataset else None)


def ran_elsewhere(record: Record) -> bool:
    """Whether another TaskWorker submitted its DAG, so that it has no plan and no reports here."""
    return any(round_.adopted and not round_.token for round_ in record.rounds)


def accepted_report(artifacts: Artifacts, attempt: Attempt | None) -> JobReport | str:
    """Return the report of a finished job, or why the job cannot be counted.

    Up to format 2, a job could be finished although its report or result had never arrived. A report that
    did arrive gave the attempt its wall time, and was kept apart only if it had more to say.
    """
    if attempt is None or (attempt.report is None and attempt.wall_s is None):
        return "its report never arrived"
    try:
        with noticing_loss():
            report = report_of(artifacts, attempt)
    except (DamagedResult, msgspec.DecodeError) as error:
        return f"its report is lost: {error}"
    return report if attempt.result or report.all_at_storage else "its result never arrived"
