"""Decides by the ledger whether a task is COMPLETED or FAILED, and tells the listeners about failed jobs."""

from collections.abc import Iterable, Mapping

from worker import clock
from worker.contracts.actions import Context
from worker.contracts.registry import LISTENERS
from worker.contracts.services import Services
from worker.contracts.storage import Write
from worker.engine import steps
from worker.model.base import replace
from worker.model.causes import by_cause
from worker.model.dataset import some_of
from worker.model.events import job_failed
from worker.model.history import JobHistory, with_jobs
from worker.model.job_ids import for_a_command
from worker.model.jobs import JobState, Node, as_ranges, failed_node, lost
from worker.model.ledger import Evidence, Ledger
from worker.model.lumis import count
from worker.model.record import Record
from worker.model.request import LOCAL
from worker.model.states import Status
from worker.store.ledger import ledger_of

CAUSES_NAMED = 3


def failure_of(
    record: Record, jobs: Mapping[str, JobHistory], ledger: Ledger | None
) -> tuple[str | None, bool]:
    """Return why the task is FAILED, or None if it is COMPLETED, and whether failed jobs are the cause.

    `ledger` is None for a task whose DAG another TaskWorker made.
    """
    excused = set(record.excused)
    if unfinished := [j for j in jobs.values() if j.state is not JobState.FINISHED and j.id not in excused]:
        causes = "; ".join(f"{len(c.jobs)} with: {c.text}" for c in by_cause(unfinished)[:CAUSES_NAMED])
        killed = sum(job.state is JobState.KILLED for job in unfinished)
        of_them = f", {killed} of them by being killed" if killed else ""
        total = len(jobs) + (ledger.tasks[0].settled_jobs if ledger else 0)
        return f"{len(unfinished)} of {total} job(s) failed{of_them}; {causes}", True
    return (_data_failure(ledger) if ledger else None), False


def _data_failure(ledger: Ledger) -> str | None:
    own = Ledger(ledger.tasks[:1])
    if own.is_sound:
        return None
    return f"{own.verdict()} {remedy(ledger) if own.is_outdated else _remedy(ledger)}".strip()


def remedy(ledger: Ledger) -> str:
    """Return what the user can do about the first problem with the task's data."""
    source, label = ledger.tasks[0].source, ledger.tasks[0].record.label
    if ledger.is_outdated:
        begin = f"{remedy(source)} Then submit" if source and source.is_outdated else "Submit"
        whose = label.campaign if label else ledger.tasks[0].record.name
        return f"{begin} the file of {whose} again{f', with --again {label.sample}' if label else ''}."
    if source and ledger.input_fault and not (ledger.missing and ledger.tasks[0].jobs):
        return remedy(source)
    if running := next((task.record.name for task in ledger.tasks if not task.record.ended), None):
        return "" if ledger.complete else f"{running} has not ended."
    if ledger.complete:
        first = ledger.tasks[0].record.recovers
        return f"That is only this recovery's part of {first}." if first else ""
    return _remedy(ledger)


def _remedy(ledger: Ledger) -> str:
    for task in ledger.tasks:
        name, is_local = task.record.name, task.record.origin == LOCAL
        if ids := for_a_command(ledger.jobs_beyond_their_mask(task)):
            again = f", then type `taskworker resubmit {name} --force --send-files --jobids {ids}`"
            return f"Make the program read only its job's lumis{again * is_local}."
        if not is_local and ledger.missing:
            return "What is missing can be the input of a new task."
        owed = ledger.owed(task)
        if doubts := [i for i in owed if i in task.accepted and task.accepted[i].is_in_doubt]:
            return (
                f"The reports of job(s) {some_of(doubts)} do not mention all their input files. If the "
                f"others were not read, `taskworker resubmit {name}` reads them. If they were, have the "
                "script list its lumis in progress.json, and resubmit with --force --send-files --jobids."
            )
        if owed and clock.now() < task.record.expires:
            return f"`taskworker resubmit {name}` tries what is missing again."
    if not ledger.tasks[-1].jobs and ledger.tasks[-1].source:
        return f"`taskworker resubmit {ledger.tasks[-1].record.name}` starts it again."
    if ledger.missing and not ledger.deleted:
        return f"`taskworker recover {ledger.tasks[-1].record.name}` submits what is missing as a new task."
    return ""


def with_incomplete_jobs(record: Record, ledger: Ledger) -> Record:
    task = ledger.tasks[0]
    return replace(
        record,
        incomplete_jobs=as_ranges(ledger.owed(task).keys() & task.accepted.keys()),
        is_outdated=ledger.is_outdated,
        unread_share=unread_share(Ledger(ledger.tasks[:1]) if ledger.tasks[1:] else ledger),
    )


def unread_share(ledger: Ledger) -> float:
    """Return the share of the selected lumis that is missing. A file whose lumis are not known is one."""
    if ledger.is_outdated:
        return 1
    missing, selected = (sum(map(count, work.values())) for work in (ledger.missing, ledger.selected))
    return missing / selected if selected else 0


def update_from_ledger(services: Services, ledger: Ledger, gone: Mapping[str, str] | None = None) -> Ledger:
    """Update the record of the ledger's first task to agree with the ledger. Return the new ledger.

    A finished job is marked as failed if its report or result is lost, or if it is in `gone`, which says for
    each job what became of its outputs.
    """
    name = ledger.tasks[0].record.name
    if reasons := {**ledger.tasks[0].lost, **(gone or {})}:
        fail_lost_jobs(services, ledger.tasks[0], reasons)
        ledger = ledger_of(services, name)
    task = ledger.tasks[0]

    def corrected(record: Record) -> Record:
        if not record.ended or record.turns != task.record.turns or record.files_on_their_way:
            return record
        record = with_incomplete_jobs(record, ledger)
        failure, jobs_failed = failure_of(record, task.jobs, ledger)
        if record.status is Status.COMPLETED and failure:
            record = record.with_failure(failure, jobs_failed=jobs_failed).with_event(failure)
            return replace(record, status=Status.FAILED)
        return record

    services.store.update(name, corrected)
    return ledger


def fail_lost_jobs(services: Services, task: Evidence, reasons: Mapping[str, str]) -> None:
    """Mark finished jobs as failed, unless they have run again since `task` was read."""
    seen = {job_id: task.jobs[job_id] for job_id in reasons}

    def failing(record: Record) -> Write:
        changed, failed = {}, list[str]()
        for number, before in services.store.nodes(
            record.name, [*{j.round.number for j in seen.values()}]
        ).items():
            after = {
                job.id: _without_result(job.node, reasons[job.id])
                for job in seen.values()
                if job.round.number == number and before.get(job.id) == job.node
            }
            record, changed[number] = with_jobs(record, number, before, after), before | after
            failed += after
        if failed:
            record = record.with_event(f"Job(s) {some_of(failed)} finished, but cannot be counted.")
        return Write(record if record.ended else steps.wake(record, services.settings), changed)

    services.dispatcher.update_and_wake(task.record.name, failing)


def _without_result(node: Node, why: str) -> Node:
    if not node.attempts:
        return failed_node(replace(node, note=f"The job finished, but {why}."))
    return failed_node(replace(node, attempts=(*node.attempts[:-1], lost(node.attempts[-1], why))))


def announce_failures(context: Context, jobs: Iterable[JobHistory]) -> None:
    """Tell the listeners about the failed ones among `jobs`. The store drops an event that comes twice.

    Call this before the write that ends the step, so that it is repeated after a crash.
    """
    if not context.services.hooks(LISTENERS):
        return
    record = context.record
    excused = set(record.excused)
    failed = (job for job in jobs if job.state is JobState.FAILED and job.id not in excused)
    context.services.store.announce([job_failed(record, job) for job in failed])
