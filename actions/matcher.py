"""SiteMatcher: checks that a round's jobs can run somewhere, before they are submitted."""

from worker.api import JOBS, Action, Context, Done, Nodes, Plan, Refuse
from worker.errors import Busy
from worker.sites import matcher
from worker.sites.matcher import Group, Offers, groups_of
from worker.sites.profiles import place
from worker.sites.survey import survey


class SiteMatcher(Action):
    offline = True
    needs = (JOBS,)
    makes = ()

    def run(self, context: Context) -> Done:
        plan, nodes = _jobs(context)
        placement = place(context, plan, nodes)
        groups = groups_of(placement.profiles, context.request)
        offers, unmatched = _match(context, groups)
        if offers.stored_since and _must_refuse(context, offers, groups, unmatched):
            # The stored survey is enough to accept a task, but a slot that fits may have come since.
            offers, unmatched = _match(context, groups, anew=True)
        warnings = placement.warnings
        outage = offers.outage if context.settings.sites.survey_slots else ""
        if outage:
            context.log.warning("matching without fresh slots", error=outage)
        if offers.is_empty:
            if outage or offers.is_live:
                why = outage or "The collector lists no slot, and no queue is described."
                warnings = [*warnings, f"It is not known whether the jobs fit any site. {why}"]
            return Done("There is nothing to match the jobs with.", warnings, until_resubmit=True)
        if not unmatched:
            return Done(f"Each of {len(nodes)} job(s) fits some site.", warnings, until_resubmit=True)
        explanation = offers.dated(matcher.nowhere(unmatched, offers))
        if any(profile.per_slot > 1 for profile in placement.profiles):
            explanation += (
                "\nWith jobsPerSlot, a slot asks for the time of all its jobs, and for spare memory."
            )
        if _must_refuse(context, offers, groups, unmatched):
            raise Refuse(explanation, "no_match")
        count = sum(len(group.job_ids) for group in unmatched)
        warning = "\n".join(filter(None, (f"Jobs may stay idle. {explanation}", offers.outage)))
        return Done(f"{count} of {len(nodes)} job(s) fit no site.", [*warnings, warning], until_resubmit=True)


def _jobs(context: Context) -> tuple[Plan, Nodes]:
    """A large task is checked whole before its first round, so that it is refused before any job runs."""
    if context.round.number or not context.round.part:
        return context.round_jobs()
    rounds = context.task.nodes(range(len(context.record.rounds))).values()
    plan = context.artifacts.load(context.round.plan, Plan)
    return plan, {job_id: node for nodes in rounds for job_id, node in nodes.items()}


def _match(context: Context, groups: list[Group], *, anew: bool = False) -> tuple[Offers, list[Group]]:
    """Return the offers, and the groups that fit none."""
    services = context.services
    offers = Offers(services.settings, None) if services.offline else survey(services, groups, anew=anew)
    unmatched = [group for group in groups if not offers.fits_somewhere(group)]
    if unmatched and offers.is_awaited:
        raise Busy(offers.outage, seconds=1)
    return offers, unmatched


def _must_refuse(context: Context, offers: Offers, groups: list[Group], unmatched: list[Group]) -> bool:
    # If the user listed the jobs one by one, a single job that fits nowhere refuses the task.
    one_is_too_many = bool(context.request.jobs) and context.round.number == 0
    return offers.is_complete and bool(unmatched) and (one_is_too_many or len(unmatched) == len(groups))
