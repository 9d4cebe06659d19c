"""How a campaign is doing, for `status` and for monitoring.

A campaign can have thousands of jobs in each of hundreds of samples. So this reads the tasks' records and a
few failed jobs, and a ledger only for a sample that a recovery has completed.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

from worker import clock
from worker.contracts.services import Services
from worker.errors import Refuse, TaskWorkerError, quoted
from worker.model.causes import Cause, by_cause
from worker.model.history import JobHistory, id_set, job_histories
from worker.model.job_ids import IdSet
from worker.model.jobs import JobState, Nodes
from worker.model.record import Record
from worker.model.states import Status
from worker.model.waiting import waiting_for
from worker.store.campaigns import DELETED, UNREADABLE, UNSUBMITTED, Campaigns, Sample, latest, status_of
from worker.store.chains import outputs_expire
from worker.store.deleted import Deletions
from worker.store.job_fields import these_jobs
from worker.store.recoveries import last_change

FAILED_JOBS_READ, FEWEST_READ = 20, 5
"""Of each sample. It is fewer than the first if that would be more than READ_IN_ALL."""
READ_IN_ALL = 1000
_UNENDED = [state for state in JobState if not state.final]
_LACKING = {
    UNSUBMITTED: "It has not been submitted yet. Submit the file again.",
    DELETED: "Its task has been deleted.",
    UNREADABLE: "Its task cannot be read. `taskworker doctor` says more.",
}


@dataclass(frozen=True)
class SampleView:
    """One sample of a campaign, with its recoveries and its merge."""

    task: str | None
    """Its first task, whose `outputs` and `report` cover the others."""
    current_task: str | None
    """The task, recovery or merge that says how the sample stands."""
    status: str
    """That task's status, or UNSUBMITTED, DELETED or UNREADABLE if the sample lacks a task."""
    merge_status: str | None
    ended: bool
    """Also true while it waits for an input that has failed."""
    counts: dict[str, int]
    """Its jobs by state, without probes, those of the merge, and failed ones whose work others were given."""
    done: float
    """The share of its input that is in accepted outputs, from 0 to 1."""
    is_estimate: bool
    """Whether `done` only counts jobs, as it does until the sample is COMPLETED or FAILED."""
    cause: str
    """Why most of its failed jobs have failed, or else why it has failed or waits."""
    left_s: float | None
    """The time that its jobs still need, if they go on ending at the same rate. None until one has ended."""
    warnings: tuple[str, ...]
    is_outdated: bool
    """Whether its input was replaced by --again, so that it needs a new task too."""

    @property
    def done_in_words(self) -> str:
        """`done` as a percentage, with a tilde if it is an estimate. 100% is only ever all of it."""
        return f"{'~' * self.is_estimate}{math.floor(self.done * 100 + 1e-9)}%"


@dataclass(frozen=True)
class FailedJobs:
    causes: list[Cause]
    """Of those that were read."""
    read: int
    total: int


@dataclass(frozen=True)
class CampaignView:
    """A campaign with its samples, as they stood at one moment."""

    name: str
    """Its whole name, `<user>/<requestName>`."""
    status: Status
    """SUBMITTED until it has ended. Then COMPLETED if all samples are, and otherwise FAILED or KILLED."""
    ended: bool
    samples: dict[str, SampleView]
    """In order of name."""
    outputs_expire: float | None
    """When the first of its tasks is deleted, with the outputs kept here."""

    @property
    def failed(self) -> list[str]:
        """The samples that have ended and are not COMPLETED."""
        return [name for name, s in self.samples.items() if s.ended and s.status != Status.COMPLETED]


def samples_of(services: Services, name: str) -> dict[str, Sample]:
    if not (samples := Campaigns(services.redis, services.store).samples(name)):
        raise Refuse(f"There is no campaign named {quoted(name)}.", "unknown_task")
    return samples


def campaign_view(services: Services, name: str) -> CampaignView:
    """`name` is the campaign's whole name."""
    samples = samples_of(services, name)
    return view_of_samples(services, name, samples, failed_jobs(services, samples))


def view_of_samples(
    services: Services, name: str, samples: Mapping[str, Sample], failed: Mapping[str, FailedJobs]
) -> CampaignView:
    views = {label: _sample_view(services, sample, failed.get(label)) for label, sample in samples.items()}
    status = status_of(samples.values())
    if status is Status.COMPLETED and any(view.status != status for view in views.values()):
        status = Status.FAILED
    oldest = min((s.tasks for s in samples.values() if s.tasks), key=last_change, default=None)
    expire = outputs_expire(services, oldest[0]) if oldest else None
    return CampaignView(name, status, status is not Status.SUBMITTED, views, expire)


def why_lacking(services: Services, sample: Sample) -> str:
    deletion = sample.task and not sample.tasks and Deletions(services.redis).of(sample.task)
    return str(deletion or _LACKING[sample.lacking or UNSUBMITTED])


def _sample_view(services: Services, sample: Sample, failed: FailedJobs | None) -> SampleView:
    tasks, current, merge, status = sample.tasks, sample.current, latest(sample.merges), sample.status
    cause = _cause(current, failed) if current and not sample.lacking else why_lacking(services, sample)
    done = 1 - math.prod(map(_unread_share, tasks))
    if status == Status.COMPLETED and tasks[1:] and (fault := _fault_in_ledger(services, tasks[0].name)):
        (done, cause), status = fault, Status.FAILED
    counts = Counter(_counts(tasks[-1]) if tasks else {})
    counts[JobState.FINISHED.value] += sum(_counts(task)[JobState.FINISHED] for task in tasks[:-1])
    return SampleView(
        task=sample.task,
        current_task=current.name if current else None,
        status=status,
        merge_status=merge.status if merge else None,
        ended=not sample.live,
        counts=dict(+counts),
        done=done,
        is_estimate=bool(done and not _is_judged(tasks[-1])),
        cause=cause,
        is_outdated=any(task.is_outdated for task in tasks),
        left_s=_left_s(current) if current else None,
        warnings=tuple(dict.fromkeys(text for task in (*tasks, *sample.merges) for text in task.warnings)),
    )


def _fault_in_ledger(services: Services, name: str) -> tuple[float, str] | None:
    """A recovered task stays FAILED, so its status cannot show that it has since lost an output."""
    from worker.engine.outcome import unread_share
    from worker.store.ledger import ledger_of

    try:
        ledger = ledger_of(services, name)
    except TaskWorkerError as error:
        return 0, f"Whether the data is whole cannot be told: {error}"
    return None if ledger.is_sound else (1 - unread_share(ledger), ledger.verdict())


def _counts(record: Record) -> Counter[str]:
    counts, handed_on = Counter(record.counts if record.shows_jobs else {}), len(record.excused)
    if record.rounds and record.rounds[-1].stage != "probe" and (first := record.rounds[0]).stage == "probe":
        counts[JobState.FINISHED] -= first.size - sum(job.startswith("0-") for job in record.excused)
    for state in (JobState.FAILED, JobState.KILLED):
        counts[state], handed_on = counts[state] - handed_on, max(handed_on - counts[state], 0)
    return +counts


def _is_judged(record: Record) -> bool:
    has_share = record.status is Status.FAILED and record.unread_share is not None
    return record.ended and (has_share or record.status is Status.COMPLETED)


def _unread_share(record: Record) -> float:
    if _is_judged(record):
        return record.unread_share or 0
    counts = _counts(record)
    if not counts or not record.rounds or record.rounds[-1].stage == "probe":
        return 1
    return 1 - counts[JobState.FINISHED] / counts.total()


def _cause(record: Record, failed: FailedJobs | None) -> str:
    if record.status is Status.COMPLETED:
        return ""
    if failed:
        return failed.causes[0].text
    return record.failure or next((text for _, text in waiting_for(record)), record.idle_reason)


def failed_jobs(services: Services, samples: Mapping[str, Sample]) -> dict[str, FailedJobs]:
    """Read some failed jobs of each sample that has any, evenly spread, and nearly always in one call."""
    tasks = {
        label: (task, total)
        for label, sample in samples.items()
        if (task := sample.current) and not sample.lacking and (task.jobs_failed or not task.ended)
        if (total := _counts(task)[JobState.FAILED])
    }
    in_all = sum(min(total, FAILED_JOBS_READ) for _, total in tasks.values())
    size = max(FEWEST_READ, FAILED_JOBS_READ * READ_IN_ALL // max(in_all, READ_IN_ALL))
    firsts = {label: next(_failed_ids(task, size), []) for label, (task, _) in tasks.items()}
    wanted = [(task.name, r.number, firsts[label]) for label, (task, _) in tasks.items() for r in task.rounds]
    read, found = iter(these_jobs(services.redis, wanted)), {}
    for label, (task, total) in tasks.items():
        jobs = _still_failed(task, {r.number: next(read) for r in task.rounds})
        if jobs := jobs or _look_further(services, task):
            found[label] = FailedJobs(by_cause(jobs), len(jobs), total)
    return found


def _look_further(services: Services, task: Record) -> list[JobHistory]:
    """A job that has failed in one round may have run again since."""
    with suppress(TaskWorkerError):  # the other samples can be shown
        for ids in _failed_ids(task, FAILED_JOBS_READ):
            nodes = {r.number: services.store.jobs(task.name, r.number, ids) for r in task.rounds}
            if jobs := _still_failed(task, nodes):
                return jobs
    return []


def _failed_ids(record: Record, size: int) -> Iterator[list[str]]:
    """Yield the jobs that have failed in any round, in parts that are each spread over all of them."""
    ids = reduce(IdSet.__or__, (id_set(round_, JobState.FAILED) for round_ in record.rounds), IdSet())
    ids = ids - IdSet.of(record.excused) if record.excused else ids
    stride = math.ceil(len(ids) / size)
    return (ids[start::stride] for start in range(stride))


def _still_failed(record: Record, nodes: Mapping[int, Nodes]) -> list[JobHistory]:
    return [job for job in job_histories(record, nodes).values() if job.state is JobState.FAILED]


def _left_s(record: Record) -> float | None:
    """Only the live rounds count, since the time between rounds says nothing about the jobs."""
    rates: Sequence[float] = [
        (round_.size - len(id_set(round_, *_UNENDED))) / max(clock.now() - round_.spooled_at, 1)
        for round_ in record.live_rounds
        if round_.spooled_at and round_.ids is not None and round_.stage != "probe"
    ]
    return sum(record.counts.get(state, 0) for state in _UNENDED) / sum(rates) if any(rates) else None
