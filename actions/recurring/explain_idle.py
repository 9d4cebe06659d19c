"""ExplainIdleJobs: tells `status` why jobs have been idle for long."""

import time
from functools import partial
from typing import cast

import structlog

from worker.contracts.actions import RecurringAction
from worker.errors import Refuse, TaskWorkerError
from worker.matching import wording
from worker.matching.matcher import groups_of
from worker.matching.survey import survey
from worker.model.base import replace
from worker.model.jobs import JobState, Nodes, Plan
from worker.model.record import Record
from worker.model.states import Status
from worker.placement import Placer, Profile
from worker.services import Services
from worker.settings import Settings

EXPLAINED = "tw:idle-explained"
"""The tasks that may hold an explanation, so that it is cleared even after they have ended."""

log = structlog.get_logger()


class ExplainIdleJobs(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.sites.explain_interval_s

    def run(self, services: Services, subject: str) -> None:
        explained = {name.decode() for name in cast(set[bytes], services.redis.smembers(EXPLAINED))}
        records = services.store.get_many({*services.store.names(status=Status.SUBMITTED), *explained})
        for name in explained.difference(record.name for record in records):
            services.redis.srem(EXPLAINED, name)
        for record in records:
            try:
                _update(services, record, record.name in explained)
            except TaskWorkerError as error:
                log.warning("idle jobs were not explained", task=record.name, error=str(error))


def _update(services: Services, record: Record, explained: bool) -> None:
    reason = _idle_reason(services, record)
    if reason:
        services.redis.sadd(EXPLAINED, record.name)
    if reason != record.idle_reason:
        services.store.update(record.name, partial(replace, idle_reason=reason))
    if explained and not reason:
        services.redis.srem(EXPLAINED, record.name)


def _idle_reason(services: Services, record: Record) -> str:
    idle = _long_idle(services, record)
    if not idle:
        return ""
    request = services.store.request(record.name)
    artifacts = services.artifacts.of(record.name)
    profiles: list[Profile] = []
    try:
        placer = Placer(services, request, record.groups)
        for number, nodes in idle.items():
            plan = artifacts.load(record.rounds[number].plan, Plan)
            profiles += placer.place((job for job in plan.jobs if job.id in nodes), nodes).profiles
    except Refuse as error:
        return f"The idle jobs would not be accepted today: {error}"
    groups = groups_of(profiles, request)
    offers = survey(services, groups, max_age_s=services.settings.sites.slots_refresh_s)
    if offers.outage:
        return f"The slots cannot be seen just now. {offers.outage}"
    return "The collector lists no slot at all." if offers.is_empty else wording.idle(groups, offers)


def _long_idle(services: Services, record: Record) -> dict[int, Nodes]:
    if record.status is not Status.SUBMITTED:
        return {}
    before = time.time() - services.settings.sites.explain_idle_after_s
    rounds = services.store.nodes(record.name, [round_.number for round_ in record.live_rounds])
    idle = {
        number: {id_: n for id_, n in nodes.items() if n.state is JobState.IDLE and n.since <= before}
        for number, nodes in rounds.items()
    }
    return {number: nodes for number, nodes in idle.items() if nodes}
