"""The overview page: the service's problems, its waiting and failed tasks, and its schedds.

The plots of a schedd's last day are coordinates for SVG, in percent of the plot's width and height.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from worker import clock
from worker.model.base import DAY
from worker.model.record import Event, Record
from worker.model.states import Status
from worker.model.waiting import Waiting
from worker.monitoring.pages import wording
from worker.monitoring.pages.listing import all_waits, label, status_counts
from worker.monitoring.pages.wording import BAD, GOOD, WARN, several, utc
from worker.schedds.availability import Availability, ScheddStatus, last_known, sample_of
from worker.services import Services
from worker.store import keys, workers
from worker.store.restarts import unknown_dags
from worker.store.schedds import SAMPLE_S, Sample, ScheddHistory

# Between samples further apart, no worker was alive, and nothing is drawn.
_GAP_S = 3 * SAMPLE_S


@dataclass(frozen=True)
class Plot:
    top: int
    paths: dict[str, str]
    """By the field of Sample."""


@dataclass(frozen=True)
class Mark:
    x: float
    width: float
    tone: str
    text: str


@dataclass(frozen=True)
class Day:
    jobs: Plot
    tasks: Plot
    states: list[Mark]
    failures: list[Mark]


def schedd_tone(sample: Sample) -> str:
    return GOOD if sample.ready else WARN if sample.reachable else BAD


def day_of(samples: Sequence[Sample]) -> Day:
    """The samples are in order, and the last is the present."""
    runs = [[samples[0]]]
    for before, sample in pairwise(samples):
        if sample.time - before.time > _GAP_S:
            runs.append([])
        runs[-1].append(sample)
    end = samples[-1].time
    failures = [
        Mark(_x(sample.time, end), 0, BAD, f"{several(more, 'submission')} failed before {utc(sample.time)}")
        for before, sample in pairwise(samples)
        if (more := sample.failures - before.failures) > 0
    ]
    return Day(
        jobs=_plot(runs, ("held", "idle", "running"), end),
        tasks=_plot(runs, ("waiting", "dags"), end),
        states=[mark for run in runs for mark in _states(run, end)],
        failures=failures,
    )


def _x(when: float, end: float) -> float:
    return round(100 - (end - when) / DAY * 100, 2)


def _plot(runs: list[list[Sample]], fields: tuple[str, ...], end: float) -> Plot:
    top = _round_up(max(getattr(sample, field) for run in runs for sample in run for field in fields))

    def line(run: list[Sample], field: str) -> str:
        points = [f"{_x(s.time, end):g},{100 - getattr(s, field) / top * 100:.1f}" for s in run]
        return f"M{points[0]}L{' '.join(points)}"  # so that a single sample is a dot

    return Plot(top, {field: "".join(line(run, field) for run in runs) for field in fields})


def _round_up(value: int) -> int:
    power: int = 10 ** (len(str(value)) - 1)
    return max(1, -(-value // power)) * power


def _states(run: list[Sample], end: float) -> list[Mark]:
    starts = [next(alike) for _, alike in groupby(run, key=lambda sample: sample.state)]
    marks = []
    for first, after in pairwise([*starts, run[-1]]):
        width = max(round((after.time - first.time) / DAY * 100, 2), 0.5)
        text = f"{first.state}, from {utc(first.time)}"
        marks.append(Mark(min(_x(first.time, end), 100 - width), width, schedd_tone(first), text))
    return marks


LATEST = 5
LATE_S = 120
"""How late a step or the collector's answer may be before the page warns of it."""
_NEEDS_AN_OPERATOR = (Waiting.FAULT, Waiting.RELEASE, Waiting.RESULTS)


@dataclass(frozen=True)
class Schedd:
    status: ScheddStatus
    now: Sample
    day: Day
    timeline: list[Event]


@dataclass(frozen=True)
class Queue:
    """The tasks that have one kind of wait."""

    kind: str
    label: str
    size: int
    oldest: str
    sentence: str


@dataclass(frozen=True)
class Overview:
    problems: list[tuple[str, str]]
    """Each with its tone, the worst first."""
    counts: dict[Status, int]
    queues: list[Queue]
    workers: list[str]
    backlog: int
    schedds: list[Schedd]
    failing: list[Status]
    failures: list[Record]
    unreadable: list[str]

    @property
    def tone(self) -> str:
        return self.problems[0][0] if self.problems else GOOD


def overview(services: Services) -> Overview:
    store, history = services.store, ScheddHistory(services.redis)
    counts, alive, schedd_statuses = (
        status_counts(services),
        workers.alive(services.redis),
        last_known(services),
    )
    queues = [
        Queue(kind, label(kind), len(tasks), *next(iter(tasks.items())))
        for kind, tasks in sorted(all_waits(services).items(), key=lambda item: -len(item[1]))
    ]
    failing = [status for status in Status if wording.tone(status) in (BAD, WARN)]
    unreadable = list(store.unreadable())
    problems = [
        *_of_workers(services, alive),
        *_of_schedds(services, schedd_statuses),
        *_of_tasks(counts, queues, unreadable),
    ]
    schedds = []
    for status in schedd_statuses:
        name, now = status.offer.name, sample_of(status)
        schedds.append(Schedd(status, now, day_of([*history.last_day(name), now]), history.timeline(name)))
    return Overview(
        problems=sorted(problems, key=lambda problem: problem[0] != BAD),
        counts=counts,
        queues=queues,
        workers=sorted(alive),
        backlog=services.dispatcher.backlog(),
        schedds=schedds,
        failing=failing,
        failures=_latest(services, failing),
        unreadable=unreadable,
    )


def _latest(services: Services, statuses: list[Status]) -> list[Record]:
    """Return the latest failures. An old task can fail today, so look by end as well as by submission."""
    redis: Any = services.redis
    names: set[str] = set()
    for status in statuses:
        by_end = redis.zinter([keys.ENDED, keys.in_status(status)], aggregate="MAX")
        names.update(map(bytes.decode, by_end[-LATEST:]), services.store.names(status=status, limit=LATEST))
    return sorted(services.store.get_many(names), key=lambda record: -record.updated)[:LATEST]


def _of_workers(services: Services, alive: list[str]) -> Iterator[tuple[str, str]]:
    if not alive:
        yield BAD, "No worker is alive, so no task moves, and what is shown of jobs and schedds may be old."
    elif services.store.up_to(keys.DUE, clock.now() - LATE_S, 1):
        yield WARN, f"Steps are more than {LATE_S // 60} minutes overdue."


def _of_schedds(services: Services, schedd_statuses: list[ScheddStatus]) -> Iterator[tuple[str, str]]:
    listing = services.directory.copy(None)
    if listing and clock.now() - listing.answered > services.settings.schedds.collector_refresh_s + LATE_S:
        yield WARN, f"The collector last listed the schedds {wording.ago(listing.answered)}."
    if unknown := sum(dag.live for dag in unknown_dags(services.redis)):
        yield WARN, f"The schedds run {several(unknown, 'DAG')} whose task has no record."
    states = [
        f"{s.offer.name} is {s.why}" for s in schedd_statuses if s.availability is not Availability.READY
    ]
    if not schedd_statuses:
        yield BAD, "No schedd is known."
    elif len(states) == len(schedd_statuses):
        yield BAD, f"No schedd takes new DAGs: {'; '.join(states)}."
    else:
        for status in schedd_statuses:
            # One that is drained or full, while others have room, is nothing to act on.
            if status.availability not in (Availability.READY, Availability.CLOSED):
                yield WARN, f"{status.offer.name} is {status.why}."


def _of_tasks(
    counts: dict[Status, int], queues: list[Queue], unreadable: list[str]
) -> Iterator[tuple[str, str]]:
    if unreadable:
        yield WARN, f"{several(len(unreadable), 'task')} cannot be read."
    if failed := counts[Status.KILLFAILED]:
        yield WARN, f"{several(failed, 'task')} could not be killed."
    for queue in queues:
        if queue.kind in _NEEDS_AN_OPERATOR:
            yield WARN, f"{several(queue.size, 'task')} held up: {queue.sentence}"
