"""Puts verdicts into the few lines that a refusal, a warning or `status` has room for."""

from collections.abc import Mapping, Sequence

from worker.sites.matching.matcher import Group, Offers
from worker.sites.reasons import Reason, distance, name_jobs, some_of

MAX_GROUPS = 3
MAX_LINES = 8
_BY_NAME = ("site", "banned_site", "no_offer")


def nowhere(groups: Sequence[Group], offers: Offers) -> str:
    """Explain groups that fit no site."""
    parts = [
        f"No site fits {name_jobs(group.job_ids)}:"
        + by_site({verdict.site: verdict.reasons for verdict in offers.verdicts(group)})
        for group in groups[:MAX_GROUPS]
    ]
    return "\n".join([*parts, *_others(groups, "No site fits")])


def idle(groups: Sequence[Group], offers: Offers) -> str:
    """Explain groups that have long been idle, beginning with those that will stay so."""
    ordered = sorted(groups, key=offers.fits_somewhere)
    parts = [_idle_group(group, offers) for group in ordered[:MAX_GROUPS]]
    return "\n".join([*parts, *_others(ordered, "Also idle:")])


def by_site(reasons: Mapping[str, Sequence[Reason]]) -> str:
    """Return a line for each explanation, with the sites that come nearest first."""
    sites_by_text: dict[str, list[str]] = {}
    for site, its in sorted(reasons.items(), key=lambda item: (_is_ruled_out(item[1]), distance(item[1]))):
        # For a site that the site lists exclude, show only that. `taskworker match` shows its other reasons.
        shown = [reason for reason in its if reason.rule in _BY_NAME] or its
        sites_by_text.setdefault("; ".join(reason.text for reason in shown), []).append(site)
    lines = [f"{some_of(sites, 5)}: {text}" for text, sites in sites_by_text.items()]
    if rest := sum(map(len, list(sites_by_text.values())[MAX_LINES:])):
        lines[MAX_LINES:] = [f"and {rest} more, which `taskworker match` lists"]
    return "".join(f"\n  {line}" for line in lines)


def _is_ruled_out(reasons: Sequence[Reason]) -> bool:
    return any(reason.rule in _BY_NAME for reason in reasons)


def _idle_group(group: Group, offers: Offers) -> str:
    fitting = [verdict for verdict in offers.verdicts(group) if verdict.fits]
    jobs = name_jobs(group.job_ids)
    if not fitting:
        return nowhere([group], offers)
    if with_slots := [verdict.site for verdict in fitting if verdict.slots]:
        return f"Slots at {some_of(with_slots)} fit {jobs}, but are busy or go to jobs of higher priority."
    queues = some_of(queue for verdict in fitting for queue in verdict.queues)
    misfits = {v.site: reasons for v in fitting if (reasons := offers.why_no_slot(group, v.site))}
    return f"No live slot fits {jobs}. A pilot has yet to start in a queue that does: {queues}." + by_site(
        misfits
    )


def _others(groups: Sequence[Group], lead: str) -> list[str]:
    count = sum(len(group.job_ids) for group in groups[MAX_GROUPS:])
    return [f"{lead} {count} more job(s), with other requirements."] if count else []
