"""The overview page: the service's problems, its waiting and failed tasks, and its schedds.

The plots of a schedd's last day are coordinates for SVG, in percent of the plot's width and height.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from worker.health import Health, Level, health
from worker.model.base import DAY
from worker.model.record import Event, Record
from worker.model.states import Status
from worker.monitoring.pages import wording
from worker.monitoring.pages.listing import all_waits, label, status_counts
from worker.monitoring.pages.wording import BAD, GOOD, WARN, several, utc
from worker.schedds.availability import ScheddStatus, sample_of
from worker.services import Services
from worker.store import keys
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
_VERDICTS = {
    Level.WELL: (GOOD, "The service is well"),
    Level.WARNING: (WARN, "The service needs attention"),
    Level.FAULT: (WARN, "The service needs attention"),
    Level.NO_START: (BAD, "Tasks cannot start"),
    Level.NO_MOVE: (BAD, "Tasks do not move"),
}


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
    health: Health
    tone: str
    heading: str
    counts: dict[Status, int]
    queues: list[Queue]
    backlog: int
    schedds: list[Schedd]
    failing: list[Status]
    failures: list[Record]
    unreadable: list[str]


def overview(services: Services) -> Overview:
    judged, history = health(services), ScheddHistory(services.redis)
    queues = [
        Queue(kind, label(kind), len(tasks), *next(iter(tasks.items())))
        for kind, tasks in sorted(all_waits(services).items(), key=lambda item: -len(item[1]))
    ]
    failing = [status for status in Status if wording.tone(status) in (BAD, WARN)]
    schedds = []
    for status in judged.schedds:
        name, now = status.offer.name, sample_of(status)
        schedds.append(Schedd(status, now, day_of([*history.last_day(name), now]), history.timeline(name)))
    return Overview(
        judged,
        *_VERDICTS[judged.level],
        counts=status_counts(services),
        queues=queues,
        backlog=services.dispatcher.backlog(),
        schedds=schedds,
        failing=failing,
        failures=_latest(services, failing),
        unreadable=list(services.store.unreadable()),
    )


def _latest(services: Services, statuses: list[Status]) -> list[Record]:
    """Return the latest failures. An old task can fail today, so look by end as well as by submission."""
    redis: Any = services.redis
    names: set[str] = set()
    for status in statuses:
        by_end = redis.zinter([keys.ENDED, keys.in_status(status)], aggregate="MAX")
        names.update(map(bytes.decode, by_end[-LATEST:]), services.store.names(status=status, limit=LATEST))
    return sorted(services.store.get_many(names), key=lambda record: -record.updated)[:LATEST]
