"""ExplainIdleJobs: works out why jobs have been idle for long, and which other task they wait behind."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from worker import clock
from worker.api import (
    JobState,
    Nodes,
    Record,
    RecurringAction,
    Refuse,
    Round,
    Services,
    Settings,
    Status,
    replace,
)
from worker.engine.each_task import for_each_task
from worker.model.history import ids_with
from worker.sites import matcher
from worker.sites.matcher import groups_of
from worker.sites.profiles import Placer, Profile
from worker.sites.survey import survey
from worker.store import keys

_NOT_EXPLAINED = "Its idle jobs were not explained"


class _Position(NamedTuple):
    """The position of a task's first idle job. A schedd starts one user's jobs in this order."""

    negated_priority: int
    negated_precedence: int
    since: float
    task: str


_Queue = tuple[str, str | None]
"""A user, and a schedd."""


class _Seen(NamedTuple):
    """What is kept of each task during a run. Whole records would make the process grow for good."""

    shown: str
    no_slot: str
    positions: dict[_Queue, _Position]


class ExplainIdleJobs(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.sites.explain_interval_s

    def run(self, services: Services, subject: str) -> None:
        redis: Any = services.redis
        # These may still hold an `idle_reason`, even if they have ended.
        explained = {name.decode() for name in redis.smembers(keys.EXPLAINED)}
        seen: dict[str, _Seen] = {}
        # Lists only tasks with running jobs. A task whose jobs fit no slot delays nobody.
        served: dict[_Queue, list[_Position]] = defaultdict(list)

        def inspect(name: str) -> None:
            if not (found := services.store.get_many([name])):
                redis.srem(keys.EXPLAINED, name)
                return
            record = found[0]
            idle = _idle(services, record)
            positions = dict(sorted(_positions(record, idle), key=lambda item: item[1], reverse=True))
            seen[name] = _Seen(record.idle_reason, _no_slot(services, record, idle), positions)
            for queue, position in positions.items() if record.counts.get(JobState.RUNNING) else ():
                served[queue].append(position)

        def explain(name: str) -> None:
            behind = (_behind(position, served[queue]) for queue, position in seen[name].positions.items())
            reason = "\n".join(filter(None, (seen[name].no_slot, next(filter(None, behind), ""))))
            if reason:
                redis.sadd(keys.EXPLAINED, name)
            if reason != seen[name].shown:
                services.store.update(name, partial(replace, idle_reason=reason))
            if name in explained and not reason:
                redis.srem(keys.EXPLAINED, name)

        names = {*services.store.names(status=Status.SUBMITTED), *explained}
        for_each_task(services, names, inspect, _NOT_EXPLAINED)
        for_each_task(services, seen, explain, _NOT_EXPLAINED)


def _positions(record: Record, idle: dict[int, Nodes]) -> Iterator[tuple[_Queue, _Position]]:
    for number, nodes in idle.items():
        round_ = record.rounds[number]
        places = ((-node.asked.priority, -round_.precedence, node.since) for node in nodes.values())
        yield (record.user, round_.schedd), _Position(*min(places), record.name)


def _behind(own: _Position, served: list[_Position]) -> str:
    first = min(served, default=own)
    if first >= own:
        return ""
    why = "are fewer" if first.negated_precedence < own.negated_precedence else "were queued earlier"
    why = "have a higher priority" if first.negated_priority < own.negated_priority else why
    return (
        f"Where the same slots fit both, its jobs wait behind those of {first.task}, which {why}. "
        "A task with a higher JobType.priority goes before its user's others."
    )


def _no_slot(services: Services, record: Record, all_idle: dict[int, Nodes]) -> str:
    before = clock.now() - services.settings.sites.explain_idle_after_s
    old = {n: {id_: job for id_, job in jobs.items() if job.since <= before} for n, jobs in all_idle.items()}
    idle = {number: nodes for number, nodes in old.items() if nodes}
    if not (idle and services.settings.sites.survey_slots):
        return ""
    request = services.store.request(record.name)
    artifacts = services.artifacts.of(record.name)
    profiles: list[Profile] = []
    try:
        placer = Placer(services, request, record.groups)
        for number, nodes in idle.items():
            profiles += placer.place(artifacts.plan(record.rounds[number].plan, nodes).jobs, nodes).profiles
    except Refuse as error:
        return f"The idle jobs would not be accepted today: {error}"
    groups = groups_of(profiles, request)
    offers = survey(services, groups)
    if not offers.is_live:
        return f"The slots cannot be seen just now. {offers.outage}"
    why = "The collector lists no slot at all." if offers.is_empty else matcher.idle(groups, offers)
    return offers.dated(why)


def _idle(services: Services, record: Record) -> dict[int, Nodes]:
    if record.status is not Status.SUBMITTED:
        return {}
    rounds = {round_.number: _maybe_idle(services, record.name, round_) for round_ in record.live_rounds}
    idle = {
        number: {id_: n for id_, n in nodes.items() if n.state is JobState.IDLE}
        for number, nodes in rounds.items()
    }
    return {number: nodes for number, nodes in idle.items() if nodes}


def _maybe_idle(services: Services, name: str, round_: Round) -> Nodes:
    if round_.ids is None:  # no poll has followed the round yet
        return services.store.nodes(name, [round_.number]).get(round_.number, {})
    return services.store.jobs(name, round_.number, ids_with(round_, JobState.IDLE))
