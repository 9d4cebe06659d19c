"""A task's page. It reads the record and a few hundred jobs at most, however many the task has."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from worker.contracts.storage import TaskStore, Unreadable
from worker.engine.waiting_tasks import unreachable_schedds
from worker.errors import Refuse
from worker.model.bulk import in_bulk
from worker.model.causes import Cause, by_cause, cause_key, message_of, with_error
from worker.model.history import JobHistory
from worker.model.job_ids import typed_ids
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.model.states import Status
from worker.monitoring.pages.apart import Reading
from worker.monitoring.pages.ledger import Data, last_reading
from worker.monitoring.pages.listing import Paged, label, paged, waits_of
from worker.monitoring.pages.spread import Spread, spreads
from worker.services import Services
from worker.store.chains import readers_of
from worker.store.recoveries import with_recoveries
from worker.store.task_jobs import TaskJobs, state_to_show

MAX_READERS = 50
SAMPLE = 200
"""Of the finished jobs, and of the failed ones, at most this many are read for the plots and the causes."""


@dataclass(frozen=True)
class JobFilter:
    """The fields are the page's query parameters."""

    state: str = ""
    cause: str = ""
    job: str = ""


@dataclass(frozen=True, slots=True)
class Job:
    history: JobHistory
    state: str

    @property
    def outcome(self) -> str:
        """Why it has failed or is held; otherwise why it last failed before, if it ever has."""
        job, node = self.history, self.history.node
        if node.note or (job.state.final and node.attempts and node.attempts[-1].exit_code):
            return with_error(job.cause, message_of(job))
        for number, attempt in reversed(list(enumerate(job.attempts, 1))):
            if attempt.exit_code:
                return with_error(f"Try {number} had {attempt.cause}", attempt.message)
        return ""


@dataclass(frozen=True)
class Jobs:
    index: TaskJobs | None = None
    counts: dict[str, int] = field(default_factory=dict)
    page: Paged[Job] = field(default_factory=lambda: paged((), 1))
    refusal: str = ""
    """What is wrong with the ids that were typed."""
    causes: Sequence[Cause] = ()
    failed_read: int = 0
    """The number of jobs in `causes`. They are a sample if more have failed."""
    spreads: Sequence[Spread] = ()
    is_sample: bool = False
    """Whether the plots leave jobs out."""


@dataclass(frozen=True)
class TaskDetails:
    record: Record
    waits: list[tuple[str, str]]
    related: list[tuple[str, str, Record | None]]
    """What each other task is to this one, its name, and its record if that can be read."""
    ledger: Reading[Data] | None
    jobs: Jobs
    damage: str
    """Why its jobs or its ledger cannot be shown."""


@in_bulk()
def task_details(
    services: Services, name: str, chosen: JobFilter, page: int, all_causes: bool
) -> TaskDetails:
    record, jobs, ledger, damage = services.store.require(name), Jobs(), None, ""
    try:
        jobs = _jobs(services, record, chosen, page, all_causes)
        if jobs.counts or record.status is Status.COMPLETED:
            ledger = last_reading(services, record)
    except Unreadable as error:
        damage = str(error)
    related = list(_related(services.store, record))
    records = {other.name: other for other in services.store.get_many(name for _, name in related)}
    return TaskDetails(
        record=record,
        waits=[(label(kind), text) for kind, text in waits_of(record, unreachable_schedds(services))],
        related=[(role, name, records.get(name)) for role, name in related],
        ledger=ledger,
        jobs=jobs,
        damage=damage,
    )


def as_shown(job: JobHistory, record: Record) -> Job:
    return Job(job, state_to_show(job, record.excused))


def _jobs(services: Services, record: Record, chosen: JobFilter, page: int, all_causes: bool) -> Jobs:
    jobs = TaskJobs(services.store, record)
    failed_ids, ids, refusal = jobs.ids(JobState.FAILED), jobs.ids(chosen.state), ""
    failed = jobs.sample(JobState.FAILED, len(failed_ids) if all_causes or chosen.cause else SAMPLE)
    if chosen.cause:
        ids = [job.id for job in failed if cause_key(job) == chosen.cause]
    if chosen.job:
        try:
            ids = typed_ids(chosen.job, "Jobs", record, jobs.ids())
        except Refuse as error:
            ids, refusal = (), str(error)
    part = paged(ids, page)
    shown = [as_shown(job, record) for job in jobs.read(part.items).values()]
    # Both states are thinned out alike, so that their bars can be compared.
    most = max(SAMPLE, len(jobs.ids(JobState.FINISHED)), len(failed_ids))
    plotted = jobs.sample(JobState.FINISHED, math.ceil(len(jobs.ids(JobState.FINISHED)) * SAMPLE / most))
    plotted += random.Random(0).sample(failed, math.ceil(len(failed_ids) * SAMPLE / most))
    return Jobs(
        index=jobs,
        counts=jobs.counts,
        page=Paged(shown, part.number, part.pages, part.total),
        refusal=refusal,
        causes=by_cause(job for job in failed if job.state is JobState.FAILED),
        failed_read=len(failed),
        spreads=spreads(plotted, services.settings.jobs.seconds_per_minute),
        is_sample=most > SAMPLE,
    )


def _related(store: TaskStore, record: Record) -> Iterator[tuple[str, str]]:
    family = [record]
    with suppress(Unreadable):
        family = with_recoveries(store, record)
    names, merge = [task.name for task in family], family[0].merged_as
    if record.input_task:
        yield "Input", record.input_task
    for name in dict.fromkeys(filter(None, (*names, record.recovers, family[-1].recovered_as))):
        if name != record.name:
            yield "Recovers" if record.recovers and name in (names[0], record.recovers) else "Recovery", name
    if merge:
        yield "Merge", merge
    readers = (reader for name in names for reader in readers_of(store, name)[:MAX_READERS])
    yield from (("Reads its outputs", reader) for reader in readers if reader != merge)


def task_log(services: Services, name: str) -> str:
    if log := services.store.log(name):
        return log
    services.store.require(name)
    return "The task has no log: no step has run for it.\n"
