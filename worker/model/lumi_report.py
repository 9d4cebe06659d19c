"""The ledger as masks and a list of files, as `report` writes them."""

from dataclasses import dataclass

from worker.errors import Refuse
from worker.model import work as works
from worker.model.base import LumiRanges
from worker.model.jobs import JobState
from worker.model.ledger import Ledger
from worker.model.lumis import difference, union


@dataclass(frozen=True)
class LumiReport:
    """What a task and its recoveries have processed, and what they have not."""

    processed: LumiRanges
    missing: LumiRanges | None
    """None if nobody knows which lumis the input has."""
    missing_files: list[str]
    events: int
    """As far as the finished jobs say."""
    jobs: int
    finished_jobs: int
    complete: bool
    """Whether all that was selected has been processed, once."""
    verdict: str
    """The same in a sentence, with what is missing or doubled."""
    recoveries: list[str]
    """The recovery tasks that are counted."""


def lumi_report(ledger: Ledger, *, only_failed: bool = False) -> LumiReport:
    """With `only_failed`, what is missing is the work of the failed jobs, and not that of running ones."""
    first = ledger.tasks[0]
    name = first.record.name
    if not first.jobs:
        raise Refuse(f"{name} is {first.record.status} and has no jobs to report on.")
    if ledger.selected and all(source.job and not source.file for source in ledger.selected):
        raise Refuse(
            f"{name} was not split by files, lumis or events, so there is nothing to report. "
            f"`taskworker outputs {name}` says whether every job has its output."
        )
    missing = _of_failed_jobs(ledger) if only_failed else ledger.missing
    lumis_known = first.input.dataset.lumis_known and not any(source.job for source in ledger.selected)
    # The parts of one lumi may lie in two files. It is processed when both have been read.
    processed = difference(works.lumis_of(ledger.covered), works.lumis_of(ledger.missing))
    return LumiReport(
        processed=processed if lumis_known else union(a.report.lumis or {} for a in ledger.accepted),
        missing=works.lumis_of(missing) if lumis_known else None,
        missing_files=works.files_of(missing),
        events=sum(accepted.attempt.events or 0 for accepted in ledger.accepted),
        jobs=sum(len(task.specs.keys() - {*task.record.excused}) for task in ledger.tasks),
        finished_jobs=len(ledger.accepted),
        complete=ledger.complete,
        verdict=ledger.verdict(),
        recoveries=[task.record.name for task in ledger.tasks[1:]],
    )


def _of_failed_jobs(ledger: Ledger) -> works.Work:
    return works.total(
        work
        for task in ledger.tasks
        for job_id, work in ledger.owed(task).items()
        if task.jobs[job_id].state is JobState.FAILED
    )
