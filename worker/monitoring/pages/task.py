"""A task's page: the totals of its jobs, and one page of the jobs themselves."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from worker.contracts.store import Unreadable
from worker.model.bulk import in_bulk
from worker.model.history import JobHistory, job_histories
from worker.model.jobs import Attempt, JobState
from worker.model.record import Record
from worker.monitoring.pages.paging import Paged, paged
from worker.monitoring.pages.waits import label, waits_of
from worker.monitoring.pages.wording import HANDED_ON
from worker.monitoring.task_checks import unreachable_schedds
from worker.services import Services

MAX_CAUSES = 10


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
    def id(self) -> str:
        return self.history.id

    @property
    def attempts(self) -> list[Attempt]:
        return self.history.attempts

    @property
    def cause(self) -> str:
        """What failed jobs are grouped by, as in `taskworker status`."""
        node = self.history.node
        if self.state != JobState.FAILED:
            return ""
        return node.note[:200] or (f"exit code {node.attempts[-1].exit_code}" if node.attempts else "unknown")

    @property
    def outcome(self) -> str:
        node = self.history.node
        return self.history.cause if node.note or (node.attempts and node.attempts[-1].exit_code) else ""

    @property
    def last_lines(self) -> str:
        """The last lines of its log, if the job quoted them in its message."""
        node = self.history.node
        return node.attempts[-1].message.strip().partition("\n")[2] if node.attempts and not node.note else ""


@dataclass(frozen=True)
class Cause:
    key: str
    jobs: list[Job]

    @property
    def sites(self) -> list[tuple[str, int]]:
        attempts = (job.history.last_attempt for job in self.jobs)
        return Counter(attempt.site for attempt in attempts if attempt and attempt.site).most_common(4)


@dataclass(frozen=True)
class TaskDetails:
    record: Record
    waits: list[tuple[str, str]]
    counts: dict[str, int]
    causes: list[Cause]
    more_causes: int
    chosen: JobFilter
    jobs: Paged[Job]
    damage: str
    """Why its jobs cannot be shown."""


@in_bulk()
def task_details(services: Services, name: str, chosen: JobFilter, page: int) -> TaskDetails:
    try:
        (record, nodes), damage = services.store.snapshot(name), ""
    except Unreadable as error:
        record, nodes, damage = services.store.require(name), {}, str(error)
    excused = set(record.excused)
    jobs = [
        Job(job, HANDED_ON if job.state is JobState.FAILED and job.id in excused else job.state.value)
        for job in job_histories(record, nodes).values()
    ]
    by_cause: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        if job.cause:
            by_cause[job.cause].append(job)
    causes = sorted((Cause(*item) for item in by_cause.items()), key=lambda cause: -len(cause.jobs))
    shown = [
        job
        for job in (by_cause.get(chosen.cause, []) if chosen.cause else jobs)
        if chosen.state in ("", job.state) and chosen.job in ("", job.id)
    ]
    return TaskDetails(
        record=record,
        waits=[(label(kind), text) for kind, text in waits_of(record, unreachable_schedds(services))],
        counts=Counter(job.state for job in jobs),
        causes=causes[:MAX_CAUSES],
        more_causes=max(0, len(causes) - MAX_CAUSES),
        chosen=chosen,
        jobs=paged(shown, page),
        damage=damage,
    )
