"""The overview page: the service's problems, its waiting and failed tasks, and its schedds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from worker import clock
from worker.model.record import Event, Record
from worker.model.states import Status
from worker.model.waiting import Waiting
from worker.monitoring.pages import wording
from worker.monitoring.pages.listing import status_counts
from worker.monitoring.pages.plots import Day, day_of
from worker.monitoring.pages.waits import all_waits, label
from worker.monitoring.pages.wording import BAD, GOOD, WARN, several
from worker.schedds.last_known import last_known, sample_of
from worker.schedds.standing import Fitness, Standing
from worker.services import Services
from worker.store import keys, workers
from worker.store.schedd_history import Sample, ScheddHistory
from worker.store.unknown_dags import unknown_dags

LATEST = 5
LATE_S = 120
"""How late a step or the collector's answer may be before the page warns of it."""
_NEEDS_AN_OPERATOR = (Waiting.FAULT, Waiting.RELEASE, Waiting.RESULTS)


@dataclass(frozen=True)
class Schedd:
    standing: Standing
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
    counts, alive, standings = status_counts(services), workers.alive(services.redis), last_known(services)
    queues = [
        Queue(kind, label(kind), len(tasks), *next(iter(tasks.items())))
        for kind, tasks in sorted(all_waits(services).items(), key=lambda item: -len(item[1]))
    ]
    failing = [status for status in Status if wording.tone(status) in (BAD, WARN)]
    unreadable = list(store.unreadable())
    problems = [
        *_of_workers(services, alive),
        *_of_schedds(services, standings),
        *_of_tasks(counts, queues, unreadable),
    ]
    schedds = []
    for standing in standings:
        name, now = standing.offer.name, sample_of(standing)
        schedds.append(Schedd(standing, now, day_of([*history.last_day(name), now]), history.timeline(name)))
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


def _of_schedds(services: Services, standings: list[Standing]) -> Iterator[tuple[str, str]]:
    listing = services.directory.copy(None)
    if listing and clock.now() - listing.answered > services.settings.schedds.collector_refresh_s + LATE_S:
        yield WARN, f"The collector last listed the schedds {wording.ago(listing.answered)}."
    if unknown := sum(dag.live for dag in unknown_dags(services.redis)):
        yield WARN, f"The schedds run {several(unknown, 'DAG')} whose task has no record."
    states = [f"{s.offer.name} is {s.why}" for s in standings if s.fitness is not Fitness.READY]
    if not standings:
        yield BAD, "No schedd is known."
    elif len(states) == len(standings):
        yield BAD, f"No schedd takes new DAGs: {'; '.join(states)}."
    else:
        for standing in standings:
            # One that is drained or full, while others have room, is nothing to act on.
            if standing.fitness not in (Fitness.READY, Fitness.CLOSED):
                yield WARN, f"{standing.offer.name} is {standing.why}."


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
