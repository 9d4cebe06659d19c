"""ExplainIdleJobs: tells `status` why jobs have been idle for long."""

from functools import partial

from worker import clock
from worker.api import (
    JobState,
    Nodes,
    Plan,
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
from worker.model.progress import ids_with
from worker.sites.matching import wording
from worker.sites.matching.matcher import groups_of
from worker.sites.matching.survey import survey
from worker.sites.placement import Placer, Profile
from worker.store.bookkeeping import Bookkeeping


class ExplainIdleJobs(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.sites.explain_interval_s

    def run(self, services: Services, subject: str) -> None:
        books = Bookkeeping(services.redis)
        explained = books.explained()

        def explain(name: str) -> None:
            # One at a time, or the process would keep the memory that all the live records took.
            if found := services.store.get_many([name]):
                _update(services, books, found[0], name in explained)
            else:
                books.forget_explained(name)

        names = {*services.store.names(status=Status.SUBMITTED), *explained}
        for_each_task(services, names, explain, "Its idle jobs were not explained")


def _update(services: Services, books: Bookkeeping, record: Record, explained: bool) -> None:
    reason = _idle_reason(services, record)
    if reason:
        books.note_explained(record.name)
    if reason != record.idle_reason:
        services.store.update(record.name, partial(replace, idle_reason=reason))
    if explained and not reason:
        books.forget_explained(record.name)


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
    before = clock.now() - services.settings.sites.explain_idle_after_s
    rounds = {round_.number: _maybe_idle(services, record.name, round_) for round_ in record.live_rounds}
    idle = {
        number: {id_: n for id_, n in nodes.items() if n.state is JobState.IDLE and n.since <= before}
        for number, nodes in rounds.items()
    }
    return {number: nodes for number, nodes in idle.items() if nodes}


def _maybe_idle(services: Services, name: str, round_: Round) -> Nodes:
    if round_.ids is None:  # no look has summed it up yet
        return services.store.nodes(name, [round_.number]).get(round_.number, {})
    return services.store.jobs(name, round_.number, ids_with(round_, JobState.IDLE))
