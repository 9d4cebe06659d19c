"""Works out at which sites a task's jobs can run, for `taskworker match`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from worker.contracts.actions import Context
from worker.errors import Refuse, Retry
from worker.model.base import Frozen, replace
from worker.model.jobs import job_order
from worker.planning import dry_run, read_task, scratch_artifacts
from worker.services import Services
from worker.settings import Settings
from worker.sites.matcher import Group, Offers, Verdict, groups_of
from worker.sites.profiles import Placer
from worker.sites.survey import current_shapes


class JobsMatch(Frozen, frozen=True, kw_only=True):
    """Jobs that fit the same sites, and fail to fit the others for the same reasons."""

    job_ids: list[str]
    verdicts: tuple[Verdict, ...]

    @property
    def fits(self) -> bool:
        return any(verdict.fits for verdict in self.verdicts)


class MatchReport(Frozen, frozen=True, kw_only=True):
    outcomes: list[JobsMatch]
    live: bool
    """Whether the collector's slots were seen."""
    warnings: list[str]
    refusal: str | None = None
    """Set if the jobs are over the service's own limit on memory."""

    @property
    def fits(self) -> bool:
        return self.refusal is None and all(outcome.fits for outcome in self.outcomes)


def report(file: Path, settings: Settings) -> MatchReport:
    """Match a task file with the queue descriptions and, if a collector is named, its slots."""
    services = Services(settings)
    with scratch_artifacts() as (artifacts, _), closing(services.condor):
        refusal = None
        try:
            request = read_task(file, settings, artifacts, planning=True)
        except Refuse as error:
            # If only the memory is over the limit, still show what the sites offer. Other faults recur.
            lenient = replace(settings, limits=replace(settings.limits, max_memory_mb=2**62))
            request, refusal = read_task(file, lenient, artifacts, planning=True), str(error)
        context = dry_run(request, settings, artifacts, before="SiteMatcher")
        return replace(_of_round(context, services), refusal=refusal)


def _of_round(context: Context, services: Services) -> MatchReport:
    plan, nodes = context.round_jobs()
    placer = Placer(context.services, context.request, context.record.groups)
    placement = placer.place(plan.jobs, nodes)
    groups = groups_of(placement.profiles, context.request)
    warnings = [*context.record.warnings, *placement.warnings]
    settings = services.settings
    offers = Offers(settings, None, placer.rules.known)
    if settings.sites.survey_slots and (context.request.collector or settings.collector):
        try:
            offers = Offers(settings, current_shapes(services, groups), placer.rules.known)
        except Retry as error:
            if offers.is_empty:
                raise
            warnings.append(f"Only the queue descriptions were used. {error}")
    return MatchReport(
        outcomes=outcomes(groups, offers), live=offers.is_live, warnings=list(dict.fromkeys(warnings))
    )


def outcomes(groups: Sequence[Group], offers: Offers) -> list[JobsMatch]:
    """Group the jobs by their verdicts. Those that fit nowhere come first."""
    job_ids: dict[tuple[Verdict, ...], list[str]] = {}
    for group in groups:
        job_ids.setdefault(tuple(offers.verdicts(group)), []).extend(group.job_ids)
    found = [
        JobsMatch(job_ids=sorted(ids, key=job_order), verdicts=verdicts) for verdicts, ids in job_ids.items()
    ]
    return sorted(found, key=lambda outcome: outcome.fits)
