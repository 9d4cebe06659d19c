"""The ledger on a task's page: what is done, what is missing and why, and the outputs, as in `outputs`."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from worker.engine.outcome import unread_share
from worker.model import work as works
from worker.model.causes import message_of, with_error
from worker.model.jobs import JobState
from worker.model.ledger import Evidence, Ledger, amount, described
from worker.model.record import Record
from worker.monitoring.pages.apart import Reading, Readings
from worker.results.outputs import family_of, outputs_in
from worker.services import Services
from worker.store.chains import with_merge
from worker.store.recoveries import with_recoveries


class OutputRow(NamedTuple):
    task: str
    job: str
    name: str
    size: int | None
    events: int | None
    location: str


class MissingRow(NamedTuple):
    what: str
    why: str
    task: str = ""
    job: str = ""


@dataclass(frozen=True)
class Data:
    """Only what the page shows is kept, since a ledger is large."""

    complete: bool
    verdict: str
    remarks: list[str]
    done: float
    """The share of the selected input that is in accepted outputs."""
    done_amount: str
    selected_amount: str
    missing: list[MissingRow]
    outputs: list[OutputRow]
    size: int | None
    """Of all the outputs, if each one's is known."""


_readings = Readings[Data](keep=16, pause_s=5, cost_factor=30)


def last_reading(services: Services, record: Record) -> Reading[Data]:
    return _readings.last(_subject(services, record))


def read_ledger(services: Services, name: str) -> None:
    _readings.renew(_subject(services, services.store.require(name)), lambda: _data(services, name))


def _subject(services: Services, record: Record) -> Hashable:
    """A reading of running tasks is shown with its time. Any change to one that has ended makes it void."""
    store = services.store
    tasks = {task.name: task for task in with_recoveries(store, record)}
    while sources := store.get_many({task.input_task or task.name for task in tasks.values()} - tasks.keys()):
        tasks |= {task.name: task for source in sources for task in (source, *with_merge(store, source))}
    return record.name, frozenset(
        (task.name, task.created, task.revision if task.ended and not task.files_on_their_way else None)
        for task in tasks.values()
    )


def _data(services: Services, name: str) -> Data:
    family, ledger = family_of(services, name)
    said = outputs_in(services, family, ledger)
    sizes = [output.size for output in said.outputs if output.size is not None]
    return Data(
        complete=said.complete,
        verdict=said.verdict,
        remarks=[*said.problems, *said.notices],
        done=1 - unread_share(ledger) if ledger.selected else float(ledger.complete),
        done_amount="" if ledger.is_outdated else amount(works.without(ledger.selected, ledger.missing)),
        selected_amount=amount(ledger.selected),
        missing=list(_missing(ledger)),
        outputs=[OutputRow(o.task, o.job, o.name, o.size, o.events, o.location) for o in said.outputs],
        size=sum(sizes) if len(sizes) == len(said.outputs) else None,
    )


def _missing(ledger: Ledger) -> Iterator[MissingRow]:
    given, under_way = [ledger.left_out], []
    for task in ledger.tasks:
        for job_id, work in ledger.owed(task).items():
            given.append(work)
            if task.jobs[job_id].state.final:
                yield MissingRow(described(work), _why(task, job_id), task.record.name, job_id)
            else:
                under_way.append(work)
    others = (
        (works.total(under_way), f"{len(under_way):,} job(s) have yet to end."),
        (ledger.left_out, "No site has it, and Data.partialDataset leaves it out."),
        (works.without(ledger.missing, works.total(given)), "No job has been given it."),
    )
    yield from (MissingRow(described(work), why) for work, why in others if work)


def _why(task: Evidence, job_id: str) -> str:
    job = task.jobs[job_id]
    if job_id in task.lost:
        return f"The job has finished, but {task.lost[job_id]}."
    if job.state is JobState.FINISHED:
        return "The job has finished, but its report does not show this as read."
    return with_error(job.cause, message_of(job)) or f"The job is {job.state}."
