"""The whole answer to "where can these jobs run?"."""

from collections.abc import Sequence

from worker.contracts.actions import Context
from worker.errors import Retry
from worker.matching.matcher import Group, Offers, Verdict, groups_of
from worker.matching.survey import survey
from worker.model.base import Frozen
from worker.model.jobs import job_order
from worker.placement import Placer
from worker.services import Services


class Outcome(Frozen, frozen=True, kw_only=True):
    """Jobs of which every site says the same."""

    job_ids: list[str]
    verdicts: tuple[Verdict, ...]

    @property
    def fits(self) -> bool:
        return any(verdict.fits for verdict in self.verdicts)


class Report(Frozen, frozen=True, kw_only=True):
    outcomes: list[Outcome]
    live: bool
    """Whether the collector's slots were seen."""
    warnings: list[str]


def report(context: Context, services: Services) -> Report:
    """Match the round of a dry run. `services` reach the collector, if one is named."""
    plan, nodes = context.round_jobs()
    placer = Placer(context.services, context.request, context.record.groups)
    placement = placer.place(plan.jobs, nodes)
    groups = groups_of(placement.profiles, context.request)
    warnings = [*context.record.warnings, *placement.warnings]
    offers = Offers(services.settings, None, placer.rules.known)
    if context.request.collector or services.settings.collector:
        try:
            offers = survey(services, groups, placer.rules.known)
        except Retry as error:
            if offers.is_empty:
                raise
            warnings.append(f"Only the queue descriptions were used. {error}")
    return Report(
        outcomes=outcomes(groups, offers), live=offers.is_live, warnings=list(dict.fromkeys(warnings))
    )


def outcomes(groups: Sequence[Group], offers: Offers) -> list[Outcome]:
    """Return first the jobs that fit nowhere."""
    job_ids: dict[tuple[Verdict, ...], list[str]] = {}
    for group in groups:
        job_ids.setdefault(tuple(offers.verdicts(group)), []).extend(group.job_ids)
    found = [
        Outcome(job_ids=sorted(ids, key=job_order), verdicts=verdicts) for verdicts, ids in job_ids.items()
    ]
    return sorted(found, key=lambda outcome: outcome.fits)
