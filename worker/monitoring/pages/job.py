"""A job's page, with each of its attempts; and its logs, as `getlog` gives them."""

from collections.abc import Hashable
from dataclasses import dataclass

from worker.errors import Refuse, quoted
from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.monitoring.pages.apart import Reading, Readings
from worker.monitoring.pages.task import Job, as_shown
from worker.results.logs import attempt_log, job_log
from worker.services import Services
from worker.store.task_jobs import history_of

SHOWN_CHARACTERS = 100_000


@dataclass(frozen=True)
class LogEnd:
    text: str
    is_cut: bool


@dataclass(frozen=True)
class JobDetails:
    record: Record
    job: Job
    latest: int
    """The number of its running attempt, or else of its last; -1 if it has had none."""
    log: Reading[LogEnd]


_readings = Readings[LogEnd](keep=64, pause_s=2)


def job_details(services: Services, name: str, job_id: str) -> JobDetails:
    record, job = _find(services, name, job_id)
    return JobDetails(record, as_shown(job, record), _latest(job), _readings.last(_subject(record, job)))


def read_log(services: Services, name: str, job_id: str) -> None:
    record, job = _find(services, name, job_id)
    _readings.renew(_subject(record, job), lambda: _end_of(job_log(services, name, job)))


def running_log(services: Services, name: str, job_id: str) -> str:
    return job_log(services, name, _find(services, name, job_id)[1]) or "The job has no log yet.\n"


def stored_log(services: Services, name: str, job_id: str, number: str, lines: int | None) -> str:
    """Attempts count from 0 across rounds, as in `getlog --out`."""
    _, job = _find(services, name, job_id)
    if number not in map(str, range(len(job.attempts))):
        raise Refuse(f"The task has no attempt {number[:20]} of a job {job.id}.")
    text = attempt_log(services, name, job, job.attempts[int(number)])
    text = "\n".join(text.splitlines()[-lines:])[-20_000:] if lines else text
    return text or "No log of this attempt has come back.\n"


def _find(services: Services, name: str, job_id: str) -> tuple[Record, JobHistory]:
    record = services.store.require(name)
    if not (job := record.shows_jobs and history_of(services.store, record, job_id)):
        raise Refuse(f"The task has no job {quoted(job_id)}.")
    return record, job


def _latest(job: JobHistory) -> int:
    return len(job.attempts) - (job.state is not JobState.RUNNING)


def _subject(record: Record, job: JobHistory) -> Hashable:
    return record.name, record.created, job.id, _latest(job)


def _end_of(log: str) -> LogEnd:
    if len(log) <= SHOWN_CHARACTERS:
        return LogEnd(log, is_cut=False)
    end = log[-SHOWN_CHARACTERS:]
    return LogEnd(end[end.find("\n", 0, 1000) + 1 :], is_cut=True)
