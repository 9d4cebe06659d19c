"""SiteMatcher: finds out whether a round's jobs can run anywhere, before a schedd hears of them."""

from worker.contracts.actions import Action, Context, Done
from worker.errors import Refuse, Retry
from worker.matching import wording
from worker.matching.matcher import Group, Offers, groups_of
from worker.matching.survey import survey
from worker.placement import place


class SiteMatcher(Action):
    offline = True

    def run(self, context: Context) -> Done:
        plan, nodes = context.round_jobs()
        placement = place(context, plan, nodes)
        groups = groups_of(placement.profiles, context.request)
        offers, stranded = _match(context, groups)
        if offers.is_empty and not offers.is_live:
            return Done("There is nothing to match the jobs with.", warnings=placement.warnings)
        if not stranded:
            return Done(f"Each of {len(nodes)} job(s) fits some site.", warnings=placement.warnings)
        explanation = wording.nowhere(stranded, offers)
        # Jobs that a user spelt out one by one stand or fall together, as they do when the file is read.
        one_is_too_many = bool(context.request.jobs) and context.round.number == 0
        if offers.is_complete and (one_is_too_many or len(stranded) == len(groups)):
            raise Refuse(explanation, "no_match")
        count = sum(len(group.job_ids) for group in stranded)
        warning = f"Jobs may stay idle. {explanation}"
        if offers.is_empty:
            warning = "Jobs may stay idle: the collector lists no slot, and no queue is described."
        return Done(f"{count} of {len(nodes)} job(s) fit no site.", warnings=[*placement.warnings, warning])


def _match(context: Context, groups: list[Group]) -> tuple[Offers, list[Group]]:
    """Slots that were seen a moment ago can pass a job, but only a fresh look can fail it."""
    for max_age_s in (context.settings.sites.slots_refresh_s, 0):
        offers = _offers(context, groups, max_age_s)
        stranded = [group for group in groups if not offers.fits_somewhere(group)]
        if not (stranded and offers.is_live):
            break
    return offers, stranded


def _offers(context: Context, groups: list[Group], max_age_s: float) -> Offers:
    if not context.services.offline:
        try:
            return survey(context.services, groups, max_age_s=max_age_s)
        except Retry as error:
            # The check is a service to the user, so it never holds a task up.
            context.log.warning("matching without the live slots", error=str(error))
    return Offers(context.settings, None)
