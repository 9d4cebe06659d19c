"""SiteMatcher: checks that a round's jobs can run somewhere, before they are submitted."""

from worker.api import JOBS, Action, Context, Done, Refuse
from worker.sites import matcher
from worker.sites.matcher import Group, Offers, groups_of, survey
from worker.sites.profiles import place


class SiteMatcher(Action):
    offline = True
    needs = (JOBS,)
    makes = ()

    def run(self, context: Context) -> Done:
        plan, nodes = context.round_jobs()
        placement = place(context, plan, nodes)
        groups = groups_of(placement.profiles, context.request)
        offers, unmatched = _match(context, groups)
        warnings = placement.warnings
        if offers.outage:
            context.log.warning("matching without fresh slots", error=offers.outage)
        if offers.is_empty:
            if not context.services.offline:
                why = offers.outage or "The collector lists no slot, and no queue is described."
                warnings = [*warnings, f"It is not known whether the jobs fit any site. {why}"]
            return Done("There is nothing to match the jobs with.", warnings=warnings)
        if not unmatched:
            return Done(f"Each of {len(nodes)} job(s) fits some site.", warnings=warnings)
        explanation = matcher.nowhere(unmatched, offers)
        # If the user listed the jobs one by one, a single job that fits nowhere refuses the task.
        one_is_too_many = bool(context.request.jobs) and context.round.number == 0
        if offers.is_complete and (one_is_too_many or len(unmatched) == len(groups)):
            raise Refuse(explanation, "no_match")
        count = sum(len(group.job_ids) for group in unmatched)
        warning = "\n".join(filter(None, (f"Jobs may stay idle. {explanation}", offers.outage)))
        return Done(f"{count} of {len(nodes)} job(s) fit no site.", warnings=[*warnings, warning])


def _match(context: Context, groups: list[Group]) -> tuple[Offers, list[Group]]:
    """Return the offers, and the groups that fit none. Cached slots are enough to accept a group.

    Before one is rejected, the collector is asked again.
    """
    services = context.services
    for max_age_s in (services.settings.sites.slots_refresh_s, 0):
        offers = (
            Offers(services.settings, None)
            if services.offline
            else survey(services, groups, max_age_s=max_age_s)
        )
        unmatched = [group for group in groups if not offers.fits_somewhere(group)]
        if not unmatched or services.offline or offers.outage:
            break
    return offers, unmatched
