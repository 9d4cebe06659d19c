"""Groups a round's jobs by what they ask for, and gives each group the submit commands that place it.

Shaper plugins can add attributes and ban sites. Their answers are checked here.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

from worker.condor.extra_jdl import ExtraJdl, check_attribute, parse_extra_jdl
from worker.condor.writer import all_of, describe
from worker.contracts.actions import Context
from worker.contracts.hooks import naming_plugin
from worker.contracts.registry import SHAPERS
from worker.contracts.services import Services
from worker.errors import Fail, Refuse
from worker.model.ads import Expr, Scalar, Value
from worker.model.base import replace
from worker.model.jobs import JobSpec, Nodes, Plan, QueueNeeds, Resources
from worker.model.request import TaskRequest
from worker.model.run_time import jobs_that_fit, slot_minutes, time_limit
from worker.settings import Settings
from worker.sites import ads
from worker.sites.platforms import Platform, microarch_level, overridden, platform_of
from worker.sites.queues import Demand, policy, queues_by_site
from worker.sites.reasons import Reason, name_jobs, some_of
from worker.sites.site_lists import SITE_ENTRY, SiteChoice, SiteRules, check_site_lists, is_listed

# A shaper may not set these: they decide where jobs run, and must agree with the placement.
_PLACEMENT_ATTRIBUTES = ("desired_", "required_", "crab_nownstageout", "crab_jobreleasetimeout")


@dataclass(frozen=True)
class Shaped:
    commands: dict[str, Value] = field(default_factory=dict)
    bans: dict[str, tuple[Reason, ...]] = field(default_factory=dict)


def shaped_by_hooks(services: Services, request: TaskRequest, asked: Resources) -> Shaped:
    shape, settings = Shaped(), services.settings
    for plugin, shaper in services.hooks(SHAPERS).items():
        with naming_plugin(plugin):
            attributes, banned = {**shaper.attributes(request, asked)}, shaper.banned_sites(request, asked)
            sites = [banned] if isinstance(banned, str) else list(banned)
        for name, value in attributes.items():
            with _failing_for_plugin(plugin, f"the attribute {name}", settings.contact):
                if name.lower().startswith(_PLACEMENT_ATTRIBUTES):
                    raise Refuse("the task decides it. To steer jobs, give resources or banned sites.")
                items = value if isinstance(value, list | tuple) else [value]
                if not all(isinstance(item, Scalar) for item in items):
                    raise Refuse("a value is text, a number, a boolean, an Expr or a list of those.")
                check_attribute(name, value, settings.extra_jdl)
                describe({f"MY.{name}": value})
            shape.commands[f"MY.{name}"] = value
        for site in sites:
            with _failing_for_plugin(plugin, f"the ban on {site!r}", settings.contact):
                if not SITE_ENTRY.fullmatch(site):
                    raise Refuse("it is not a site's name or a pattern.")
            shape.bans[site] = (Reason("banned_site", f"the plugin {plugin} keeps these jobs from it"),)
    return shape


@contextmanager
def _failing_for_plugin(plugin: str, what: str, contact: str) -> Iterator[None]:
    """Fail the task and name the plugin. It is not a Refuse, because the user can do nothing about it."""
    try:
        yield
    except (Refuse, TypeError) as error:
        raise Fail(f"The plugin {plugin} cannot give jobs {what}: {error} Contact {contact}.") from None


_DESIRED_SITES = "my.desired_sites"
_RUN_TIMES = ("MY.MaxWallTimeMins", "MY.MaxWallTimeMinsRun", "MY.EstimatedWallTimeMins")
_Bans = dict[str, tuple[Reason, ...]]
_Key = tuple[tuple[str, ...] | None, Resources, QueueNeeds | None]


@dataclass(frozen=True)
class Profile:
    """Jobs with identical requirements."""

    job_ids: list[str]
    commands: dict[str, Value]
    """The submit commands that affect matching."""
    choice: SiteChoice
    demand: Demand
    per_slot: int = 1
    """How many of the jobs share a slot. `commands` and `demand` are those of the slot."""


@dataclass(frozen=True)
class Placement:
    profiles: list[Profile]
    warnings: list[str]
    extra_jdl: ExtraJdl


SPARE_MEMORY_MB, SPARE_MEMORY_SHARE = 100, 0.1
MOST_PACK_RESULTS_MB = 1000
"""A pack's results are fetched from the schedd as one file."""


def pack_results_mb(jobs: int, settings: Settings) -> int:
    """Return the size of its results above which a pack starts no further job."""
    each_mb = settings.stageout.max_returned_mb + math.ceil(2 * settings.stageout.max_log_kb / 1024)
    return min(jobs * each_mb, MOST_PACK_RESULTS_MB)


def slot_for(asked: Resources, jobs: int, settings: Settings) -> Resources:
    """Return what an HTCondor job asks for, if there are so many jobs that each ask for `asked`.

    A pack has memory to spare, so that the wrapper stops a job that grows before the pool stops the slot.
    It takes none beyond what is sure to be on offer. Its disk holds the sandbox twice, and the results.
    """
    limits = settings.limits
    count = min(asked.per_slot, jobs, jobs_that_fit(asked.runtime_min, limits.max_runtime_min))
    if count == 1:
        return replace(asked, per_slot=1)
    memory_mb = asked.memory_mb + max(SPARE_MEMORY_MB, int(asked.memory_mb * SPARE_MEMORY_SHARE))
    if asked.memory_mb <= (sure_mb := limits.memory_per_core_mb * asked.cores):
        memory_mb = min(memory_mb, sure_mb)
    return replace(
        asked,
        per_slot=count,
        memory_mb=memory_mb,
        runtime_min=slot_minutes(asked.runtime_min, count),
        disk_mb=asked.disk_mb and 2 * asked.disk_mb + pack_results_mb(count, settings),
    )


def place(context: Context, plan: Plan, nodes: Nodes) -> Placement:
    """Raise Refuse if the request is at fault, or if a job is left without a site."""
    placer = Placer(context.services, context.request, context.record.groups)
    if failing := context.record.avoided_sites:
        nodes = {
            job_id: replace(node, asked=replace(node.asked, avoid=(*node.asked.avoid, *failing)))
            for job_id, node in nodes.items()
        }
    placement = placer.place(plan.jobs, nodes)
    for profile in placement.profiles:
        if profile.choice.sites == ():
            raise Refuse(_no_site_left(profile, placer.rules.known), "no_site")
    return placement


class Placer:
    """Works out once what all the jobs of a task share."""

    def __init__(self, services: Services, request: TaskRequest, groups: Sequence[str]) -> None:
        settings = services.settings
        payload = request.payload
        self._services = services
        self._payload = payload
        self._shaped = cache(partial(shaped_by_hooks, services, request))
        self._lists = request.sites
        self.rules = SiteRules(services, request)
        self._groups = ads.proven_groups(request.user, groups)
        self._extra = extra = parse_extra_jdl(request, settings)
        self._ignores_sites = settings.ignores_sites
        self._named_sites = () if self._ignores_sites else _named_sites(services, extra)
        # If the user's DESIRED_SITES names sites, we write that attribute, without the banned ones.
        self._user_commands = {
            name: value
            for name, value in extra.commands.items()
            if not (self._named_sites and name.lower() == _DESIRED_SITES)
        }
        platform = platform_of(payload.scram_arch, settings.sites) if payload.scram_arch else Platform()
        self._platform, self._warnings = overridden(platform, extra, settings.sites)
        self._choices: dict[object, SiteChoice] = {}
        described = settings.sites.elements if settings.sites.descriptions_complete else {}
        self._queues = queues_by_site(described, settings.sites)
        level = microarch_level(payload.min_microarch)
        if level is None:
            self._warnings.append(
                f"The micro-architecture {payload.min_microarch!r:.100} is neither any nor x86-64-vN, "
                "so it is ignored."
            )
        self._shared: dict[str, Value] = {
            **self._platform.ads,
            "MY.REQUIRED_MINIMUM_MICROARCH": level or 0,
            **ads.gpu_commands(payload.gpu),
            **ads.container_commands(payload.container_image if settings.uses_existing_pool else None),
            **({"MY.CMSGroups": ",".join(groups)} if groups else {}),
        }
        if extra.constant("AccountingGroup") is None:
            self._shared |= ads.accounting_commands(request.user.name, self._groups, settings.sites)

    def place(self, jobs: Iterable[JobSpec], nodes: Nodes) -> Placement:
        """Like the function `place`, but a profile with no site is returned and not refused."""
        grouped: dict[_Key, list[str]] = {}
        for job in jobs:
            grouped.setdefault((job.sites, nodes[job.id].asked, job.needs), []).append(job.id)
        profiles = [self._profile(job_ids, *key) for key, job_ids in grouped.items()]
        return Placement(profiles, list(dict.fromkeys((*self._warnings, *self.rules.warnings))), self._extra)

    def _profile(
        self, job_ids: list[str], data: tuple[str, ...] | None, asked: Resources, needs: QueueNeeds | None
    ) -> Profile:
        asked = slot_for(asked, len(job_ids), self._services.settings)
        demand, shaped = self._demand(asked, needs), self._shaped(asked)
        choice, of_sites = self._sites(data, asked, demand, {**shaped.bans, **self._bans(demand)})
        required = [of_sites]
        if needs:
            required.append(
                ads.queue_requirements(needs, asked.cores, slots_have_tags=not self._ignores_sites)
            )
        commands: dict[str, Value] = {
            "request_memory": asked.memory_mb,
            "request_cpus": asked.cores,
            "priority": asked.priority,
            **(dict.fromkeys(_RUN_TIMES, asked.runtime_min) if time_limit(asked.runtime_min) else {}),
            **self._shared,
        }
        if data is not None:
            commands["MY.DESIRED_CMSDataLocations"] = ",".join(sorted(data))
        for name, resubmitted in (("Whitelist", asked.whitelist), ("Blacklist", asked.blacklist)):
            if resubmitted is not None and needs is None:
                commands[f"MY.CRAB_Site{name}"] = resubmitted
        conditions = [Expr("stringListMember(TARGET.Arch, MY.DESIRED_Archs)")] if self._platform.archs else []
        for part in required:
            commands |= part.commands
            conditions += map(Expr, part.conditions)
        if isinstance(own := self._user_commands.get("requirements"), Expr):
            conditions.append(own)
        # HTCondor ignores letter case in names, so the user's and the shapers' must replace ours.
        for above in (self._user_commands, _disk_commands(asked), shaped.commands):
            replaced = {name.lower() for name in above}
            replaced |= {"my.requestdisk"} if "request_disk" in above else set()
            commands = {
                name: value for name, value in commands.items() if name.lower() not in replaced
            } | above
        commands["requirements"] = all_of(*conditions)
        return Profile(job_ids, commands, choice, demand, asked.per_slot)

    def _demand(self, asked: Resources, needs: QueueNeeds | None) -> Demand:
        if needs:
            return Demand(needs, asked.cores, asked.memory_mb, self._groups)
        platform = self._platform
        needs = QueueNeeds(
            platforms=platform.queue_platforms,
            job_types=(self._payload.job_type,),
            tags=("GPU",) if self._payload.gpu or "request_gpus" in self._user_commands else (),
        )
        return Demand(needs, asked.cores, asked.memory_mb, self._groups, asked.runtime_min, platform.archs)

    def _sites(
        self, data: tuple[str, ...] | None, asked: Resources, demand: Demand, bans: _Bans
    ) -> tuple[SiteChoice, ads.Requirements]:
        if self._ignores_sites:
            return self.rules.choose(data, asked), ads.Requirements()
        if any(name.lower() == _DESIRED_SITES for name in self._user_commands):
            return self._computed_sites(bans)
        # With a resubmit, crabserver repeats the task's own whitelist. Only a different one replaces
        # DESIRED_SITES.
        if self._named_sites and asked.whitelist in (None, self._lists.whitelist):
            data, asked = None, self._within_named_sites(asked)
        key = (data, asked.whitelist, asked.blacklist, asked.avoid, *bans.items())
        if key not in self._choices:
            check_site_lists(self._services, None, demand.needs.banned_sites)
            self._choices[key] = self.rules.choose(data, asked, bans)
        choice = self._choices[key]
        return choice, ads.site_requirements(choice, enforce=not self.rules.pool_is_known)

    def _within_named_sites(self, asked: Resources) -> Resources:
        """A user's DESIRED_SITES replaces the task's lists. A resubmit's blacklist still takes sites away."""
        unwanted = set(asked.blacklist or ()) - set(self._lists.blacklist)
        left = [site for site in self._named_sites if not is_listed(site, unwanted)]
        if not left:
            raise Refuse(
                "The blacklist leaves none of your DESIRED_SITES. Resubmit with a whitelist.", "no_site"
            )
        return replace(asked, whitelist=tuple(left), blacklist=())

    def _computed_sites(self, bans: _Bans) -> tuple[SiteChoice, ads.Requirements]:
        """DESIRED_SITES is an expression, by the operators' grant. So the bans go into the requirements."""
        choice = self.rules.choose(None, Resources(whitelist=(), blacklist=()), bans)
        required = ads.pattern_requirements((), choice.bans)
        if not self.rules.pool_is_known:
            required.conditions.append(f"stringListMember({ads.SITE}, MY.DESIRED_SITES)")
        return choice, required

    def _bans(self, demand: Demand) -> _Bans:
        """Return the job's BannedSites, and the sites where `policy` closes every queue to the job."""
        bans: _Bans = dict.fromkeys(
            demand.needs.banned_sites, (Reason("banned_site", "it is in BannedSites"),)
        )
        for site, queues in self._queues.items():
            if all(any(policy(demand, queue)) for queue in queues):
                bans[site] = (*bans.get(site, ()), *policy(demand, queues[0]))
        return bans


def _disk_commands(asked: Resources) -> dict[str, Value]:
    """These replace a request in extraJDL, so that a job which has outgrown that one can get more."""
    return {} if asked.disk_mb is None else {"request_disk": asked.disk_mb * 1024}


def _named_sites(services: Services, extra: ExtraJdl) -> tuple[str, ...]:
    named = extra.names("DESIRED_SITES")
    if not named and isinstance(extra.constant("DESIRED_SITES"), str):
        raise Refuse("Your DESIRED_SITES names no site. Name some, or leave it out.")
    try:
        check_site_lists(services, named, None)
    except Refuse as error:
        raise Refuse(f"Your DESIRED_SITES serves as the whitelist. {error}", error.code) from None
    return named


def _no_site_left(profile: Profile, known: frozenset[str]) -> str:
    choice = profile.choice
    named = [entry for entry in choice.whitelist if "*" not in entry]
    sites_by_reason: dict[str, list[str]] = {}
    for site in choice.data or named or known:
        text = "; ".join(reason.text for reason in choice.objections(site))
        sites_by_reason.setdefault(text, []).append(site)
    lines = [f"\n  {some_of(sites)}: {text}" for text, sites in sorted(sites_by_reason.items())]
    return f"No site is left for {name_jobs(profile.job_ids)}." + "".join(lines)
