"""A task's page, with the totals of its jobs and one page of the jobs themselves; and its logs as text."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import islice

from worker.contracts.storage import Unreadable
from worker.errors import Fail, Refuse
from worker.model.bulk import in_bulk
from worker.model.history import JobHistory, job_histories
from worker.model.jobs import Attempt, JobState
from worker.model.record import Record
from worker.monitoring.pages.listing import Paged, label, paged, waits_of
from worker.monitoring.pages.wording import HANDED_ON
from worker.monitoring.task_checks import unreachable_schedds
from worker.services import Services
from worker.store.results import LOGS, MAIN_LOG, Chunks, DamagedResult, result_files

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


# The job made its archive, which may unpack to any size.
_MAX_READ_MB = 200


def task_log(services: Services, name: str) -> str:
    if log := services.store.log(name):
        return log
    services.store.require(name)
    return "The task has no log: no step has run for it.\n"


def job_log(services: Services, name: str, job_id: str, number: str, lines: int | None) -> str:
    """Return the end of an attempt's log. Attempts count from 0 across rounds, as in `getlog --out`."""
    record = services.store.require(name)
    nodes = {r.number: services.store.jobs(name, r.number, [job_id]) for r in record.rounds}
    job = job_histories(record, nodes).get(job_id)
    attempts = job.attempts if job else []
    if number not in map(str, range(len(attempts))):
        raise Refuse(f"The task has no attempt {number[:20]} of a job {job_id[:20]}.")
    try:
        for member, chunks in result_files(services.artifacts.of(name), attempts[int(number)].result, LOGS):
            if member == MAIN_LOG:
                text = _end_of(chunks)
                return "\n".join(text.splitlines()[-lines:])[-20_000:] if lines else text
    except DamagedResult as error:
        raise Fail(f"What the job sent back is damaged: {error}") from None
    return "No log of this attempt has come back.\n"


def _end_of(chunks: Chunks) -> str:
    last = deque(enumerate(islice(chunks, _MAX_READ_MB)), maxlen=2)
    text = b"".join(chunk for _, chunk in last).decode(errors="replace")
    if last and last[0][0]:
        return f"[The first {last[0][0]} MB are left out. `taskworker getlog --out` has them.]\n{text}"
    return text
