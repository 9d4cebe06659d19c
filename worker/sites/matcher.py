"""Says where jobs can run, and why not elsewhere, in the few lines that a refusal or `status` has room for.

Each group of similar jobs is matched once with each shape of slots and each described queue.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from worker import clock
from worker.model.base import Frozen
from worker.model.jobs import job_order
from worker.model.request import TaskRequest
from worker.settings import Settings
from worker.sites import queues, slot_match
from worker.sites.job_ad import job_ad
from worker.sites.profiles import Profile
from worker.sites.queues import local_elements
from worker.sites.reasons import Reason, distance, in_rule_order, name_jobs, nearest, some_of
from worker.sites.slot_match import Side
from worker.sites.slots import UNNAMED, Shape

_Judged = list[tuple[slot_match.Slots, list[slot_match.Misfit]]]

MAX_GROUPS = 3
MAX_LINES = 8
_WORTH_DATING_S = 120
_BY_NAME = ("site", "banned_site", "no_offer")


class Verdict(Frozen, frozen=True, kw_only=True):
    """What one site offers a group of jobs."""

    site: str
    slots: int = 0
    """Live slots that fit, busy or not."""
    queues: tuple[str, ...] = ()
    """Described queues that fit."""
    reasons: tuple[Reason, ...] = ()
    """Why nothing fits."""

    @property
    def fits(self) -> bool:
        return not self.reasons


@dataclass(frozen=True)
class Group:
    """Jobs that match the same slots and queues."""

    profile: Profile
    request: TaskRequest

    @property
    def job_ids(self) -> list[str]:
        return self.profile.job_ids

    @cached_property
    def side(self) -> Side:
        return Side(job_ad(self.profile.commands, self.request))

    @cached_property
    def apart_from_sites(self) -> str:
        commands = self.profile.commands.items()
        rest = [item for item in commands if item[0].lower().removeprefix("my.") not in slot_match.SITE_LISTS]
        return f"{rest} {self.profile.demand}"


def groups_of(profiles: Iterable[Profile], request: TaskRequest) -> list[Group]:
    """Join the profiles that differ only in priority."""
    alike: dict[object, list[Profile]] = {}
    for profile in profiles:
        commands = tuple(str(item) for item in profile.commands.items() if item[0] != "priority")
        alike.setdefault((commands, profile.demand, id(profile.choice)), []).append(profile)
    return [
        Group(replace(same[0], job_ids=sorted((i for p in same for i in p.job_ids), key=job_order)), request)
        for same in alike.values()
    ]


def wanted_attributes(groups: Iterable[Group]) -> list[str]:
    """Return the slot attributes that the jobs look at."""
    names: set[str] = set()
    for group in {str(group.profile.commands["requirements"]): group for group in groups}.values():
        ad = group.side.ad
        names.update(name for clause in group.side.clauses for name in clause.other)
        if "RequireGPUs" in ad:
            names.update(f"GPUs_{name}" for name in ad.externalRefs(ad.lookup("RequireGPUs")))
    return sorted(name for name in names if name.isidentifier())


class Offers:
    """All that is known of where jobs can run. `shapes` is None if the collector was not asked."""

    def __init__(
        self,
        settings: Settings,
        shapes: Sequence[Shape] | None,
        known: Iterable[str] = (),
        *,
        outage: str = "",
        stored_since: float | None = None,
        is_awaited: bool = False,
    ) -> None:
        self.outage = outage
        """Why the slots are missing, or out of date."""
        self.is_awaited = is_awaited
        """Whether the outage is only that another process is taking the survey."""
        self.stored_since = stored_since
        """When the slots were seen, unless they were surveyed for these offers."""
        self.is_live = shapes is not None
        self._slots = slot_match.slots_by_site(shapes or ())
        elements = dict(settings.sites.elements)
        # The local pool starts no pilots. So once a site has a live slot, its description is not needed.
        elements |= {name: e for name, e in local_elements(settings).items() if e.site not in self._slots}
        self._queues = queues.queues_by_site(elements, settings.sites)
        self._sites = {*self._slots, *self._queues, *known}
        self._other_reasons: dict[tuple[str, str], list[Reason]] = {}
        self.is_empty = not (self._slots or self._queues)
        promised = settings.sites.descriptions_complete or settings.sites.local_pool
        self.is_complete = promised and not (self.is_empty or outage)
        """Whether a job that fits nothing here can never run."""

    def dated(self, explanation: str) -> str:
        """Add when the slots were seen, unless that was just now."""
        if self.stored_since is None or clock.now() - self.stored_since < _WORTH_DATING_S:
            return explanation
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self.stored_since))
        return f"{explanation}\nThe slots were surveyed on {when}."

    def fits_somewhere(self, group: Group) -> bool:
        """Quicker than `verdicts`: it stops at the first slot or queue that fits, and builds no reasons."""
        choice = group.profile.choice
        sites = self._sites if choice.sites is None else (*choice.sites, UNNAMED)
        return any(
            any(self._fitting_queues(group, site))
            or any(not slot_match.misfits(group.side, slots) for slots in self._slots.get(site, ()))
            for site in sites
            if site == UNNAMED or not choice.objections(site)
        )

    def verdicts(self, group: Group) -> list[Verdict]:
        choice = group.profile.choice
        named = (entry for entry in choice.whitelist if "*" not in entry)
        return [self.verdict(group, site) for site in sorted({*self._sites, *(choice.data or ()), *named})]

    def verdict(self, group: Group, site: str) -> Verdict:
        if site != UNNAMED and (excluded := group.profile.choice.objections(site)):
            # Most sites are ruled out by the data's location. Their other reasons do not depend on the data,
            # so they are cached.
            key = (group.apart_from_sites, site)
            if key not in self._other_reasons:
                self._other_reasons[key] = self._reasons(
                    group, site, self._judged(group, site), excluded=True
                )
            return Verdict(site=site, reasons=in_rule_order([*excluded, *self._other_reasons[key]]))
        judged = self._judged(group, site)
        count = sum(slots.count for slots, failed in judged if not failed)
        names = tuple(self._fitting_queues(group, site))
        if count or names:
            return Verdict(site=site, slots=count, queues=names)
        return Verdict(site=site, reasons=in_rule_order(self._reasons(group, site, judged, excluded=False)))

    def why_no_slot(self, group: Group, site: str) -> list[Reason]:
        """Return what keeps the jobs from the site's live slots, whatever its queues promise."""
        return nearest(
            slot_match.explain(group.side, *pair, site_is_excluded=False)
            for pair in self._judged(group, site)
        )

    def _judged(self, group: Group, site: str) -> _Judged:
        return [(slots, slot_match.misfits(group.side, slots)) for slots in self._slots.get(site, ())]

    def _fitting_queues(self, group: Group, site: str) -> Iterator[str]:
        demand = group.profile.demand
        return (queue.name for queue in self._queues.get(site, ()) if not queues.objections(demand, queue))

    def _reasons(self, group: Group, site: str, judged: _Judged, *, excluded: bool) -> list[Reason]:
        of_slots = [slot_match.explain(group.side, *pair, site_is_excluded=excluded) for pair in judged]
        of_queues = [queues.objections(group.profile.demand, queue) for queue in self._queues.get(site, ())]
        if not (of_slots or of_queues):
            lacking = "no live slot and no queue description" if self.is_live else "no queue description"
            return [Reason("no_offer", f"it has {lacking}")]
        return [*nearest(of_slots), *nearest(of_queues)] if all((*of_slots, *of_queues)) else []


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
