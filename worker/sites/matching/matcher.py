"""Matches each group of similar jobs with each shape of slots and each described queue, once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from worker.model.base import Frozen
from worker.model.jobs import job_order
from worker.model.request import TaskRequest
from worker.settings import Settings
from worker.sites import queues
from worker.sites.local_sites import local_elements
from worker.sites.matching import live
from worker.sites.matching.clauses import Side
from worker.sites.matching.job_ad import job_ad
from worker.sites.matching.shapes import UNNAMED, Shape
from worker.sites.placement.profiles import Profile
from worker.sites.reasons import Reason, in_rule_order, nearest

_Judged = list[tuple[live.Slots, list[live.Misfit]]]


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
        rest = [item for item in commands if item[0].lower().removeprefix("my.") not in live.SITE_LISTS]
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
    ) -> None:
        self.outage = outage
        """Why the slots are missing, or out of date."""
        self.is_live = shapes is not None
        self._slots = live.slots_by_site(shapes or ())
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

    def fits_somewhere(self, group: Group) -> bool:
        """Quicker than `verdicts`: it stops at the first slot or queue that fits, and builds no reasons."""
        choice = group.profile.choice
        sites = self._sites if choice.sites is None else (*choice.sites, UNNAMED)
        return any(
            any(self._fitting_queues(group, site))
            or any(not live.misfits(group.side, slots) for slots in self._slots.get(site, ()))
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
            live.explain(group.side, *pair, site_is_excluded=False) for pair in self._judged(group, site)
        )

    def _judged(self, group: Group, site: str) -> _Judged:
        return [(slots, live.misfits(group.side, slots)) for slots in self._slots.get(site, ())]

    def _fitting_queues(self, group: Group, site: str) -> Iterator[str]:
        demand = group.profile.demand
        return (queue.name for queue in self._queues.get(site, ()) if not queues.objections(demand, queue))

    def _reasons(self, group: Group, site: str, judged: _Judged, *, excluded: bool) -> list[Reason]:
        of_slots = [live.explain(group.side, *pair, site_is_excluded=excluded) for pair in judged]
        of_queues = [queues.objections(group.profile.demand, queue) for queue in self._queues.get(site, ())]
        if not (of_slots or of_queues):
            lacking = "no live slot and no queue description" if self.is_live else "no queue description"
            return [Reason("no_offer", f"it has {lacking}")]
        return [*nearest(of_slots), *nearest(of_queues)] if all((*of_slots, *of_queues)) else []
