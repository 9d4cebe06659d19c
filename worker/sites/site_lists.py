"""Which sites a job may use. Precedence: the global blacklist, then the whitelist, then the blacklist."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING

from worker.contracts.plugins import SiteCatalog
from worker.contracts.registry import SITE_CATALOGS
from worker.errors import Refuse, quoted
from worker.model.jobs import Resources
from worker.model.request import TaskRequest
from worker.sites.reasons import Reason, some_of

if TYPE_CHECKING:
    from worker.contracts.services import Services

MAX_ENTRIES = 1000
SITE_ENTRY = re.compile(r"[A-Za-z0-9_.*-]{1,100}")
_TIER_1 = "T1_*"


def check_site_lists(
    services: "Services", whitelist: Sequence[str] | None, blacklist: Sequence[str] | None
) -> None:
    """Refuse a name that is no site, or a pattern that matches none."""
    if not (whitelist or blacklist):
        return
    catalog = _catalog(services)
    for what, entries in (("whitelist", whitelist or ()), ("blacklist", blacklist or ())):
        if len(entries) > MAX_ENTRIES:
            raise Refuse(f"The site {what} is over the limit of {MAX_ENTRIES} entries.")
        for entry in entries:
            if not SITE_ENTRY.fullmatch(entry):
                raise Refuse(
                    f"{quoted(entry, 100)} in the site {what} is not a site name: give one name per entry, "
                    "of letters, digits, '_', '.' and '-', with * for any text.",
                    "unknown_site",
                )
        if catalog.complete:
            known = catalog.processing_sites()
            for entry in _unmatched(entries, known):
                problem = "matches no known site" if "*" in entry else "is not a known site"
                raise Refuse(f"{entry} in the site {what} {problem}. {_hint(entry, known)}", "unknown_site")


@dataclass(frozen=True)
class SiteChoice:
    """The sites of one job, and what rules out the others."""

    sites: tuple[str, ...] | None = None
    """Sorted. None if the pool's sites are not known; then only the patterns below can be applied."""
    data: tuple[str, ...] | None = None
    whitelist: tuple[str, ...] = ()
    blacklist: tuple[str, ...] = ()
    gpu_sites: tuple[str, ...] | None = None
    avoided: tuple[str, ...] = ()
    bans: Mapping[str, Sequence[Reason]] = field(default_factory=dict)
    """By site or pattern. No whitelist lifts these."""

    def objections(self, site: str) -> list[Reason]:
        reasons = list(self.bans.get(site, ()))
        reasons += (
            reason for ban in self._ban_patterns if fnmatchcase(site, ban) for reason in self.bans[ban]
        )
        if self.data is not None and site not in self.data:
            reasons.append(Reason("site", f"the input data is only at {some_of(self.data)}"))
        if self.gpu_sites is not None and site not in self.gpu_sites:
            reasons.append(Reason("gpu", "it is not one of the GPU sites"))
        if not is_listed(site, self.whitelist):
            if self.whitelist:
                reasons.append(Reason("site", f"it is not in the whitelist ({some_of(self.whitelist)})"))
            if is_listed(site, self.blacklist):
                reasons.append(Reason("banned_site", "it is in the blacklist"))
        if site in self.avoided:
            reasons.append(Reason("banned_site", "this job, or most of the task's jobs, failed there"))
        if not reasons and self.sites is not None and site not in self.sites:
            reasons.append(Reason("site", "it is not in the site catalogue"))
        return reasons

    @cached_property
    def _ban_patterns(self) -> list[str]:
        return [ban for ban in self.bans if "*" in ban]


class SiteRules:
    """A task's site rules. Raises Retry while the site catalogue cannot answer."""

    def __init__(self, services: "Services", request: TaskRequest) -> None:
        settings = services.settings.sites
        self._services = services
        self._request = request
        self._catalog = _catalog(services)
        self._everywhere = request.activity in settings.run_everywhere_activities
        self._gpu_sites = settings.gpu_sites if request.payload.gpu else None
        self._checked: set[tuple[tuple[str, ...], tuple[str, ...]]] = set()
        self.known = self._catalog.processing_sites()
        ignored = self._everywhere or request.sites.ignore_global_blacklist
        self.banned = frozenset() if ignored else self._catalog.banned_sites()
        self.warnings: list[str] = []
        no_pool_yet = services.settings.collector is None and services.settings.uses_local_pool
        self.pool_is_known = self._catalog.complete or no_pool_yet
        """Whether we know all of the pool's sites. If not, its slots may not read DESIRED_SITES either."""

    def choose(
        self,
        data_sites: Iterable[str] | None,
        asked: Resources | None = None,
        bans: Mapping[str, Sequence[Reason]] | None = None,
    ) -> SiteChoice:
        """Return the sites for a job whose input is at `data_sites`, or can be read anywhere."""
        request = self._request
        asked = asked or request.resources
        whitelist = request.sites.whitelist if asked.whitelist is None else asked.whitelist
        blacklist = request.sites.blacklist if asked.blacklist is None else asked.blacklist
        if self._services.settings.ignores_sites:
            if named := {*whitelist, *blacklist}:
                self.warnings.append(
                    f"This pool has no grid sites, so the task's sites {some_of(named)} have no effect."
                )
            return SiteChoice()
        self._check(whitelist, blacklist)
        overridden = self._everywhere and bool(whitelist)
        anywhere = data_sites is None or request.data.ignore_locality or overridden
        all_bans = {site: list(reasons) for site, reasons in (bans or {}).items()}
        for site in self.banned:
            all_bans.setdefault(site, []).append(Reason("banned_site", "it is in the global blacklist"))
        if request.payload.job_type == "PrivateMC" and not overridden:
            all_bans.setdefault(_TIER_1, []).append(Reason("banned_site", "T1 sites take no PrivateMC jobs"))
        choice = SiteChoice(
            data=None if anywhere else tuple(data_sites or ()),
            whitelist=whitelist,
            blacklist=blacklist,
            gpu_sites=self._gpu_sites,
            bans=all_bans,
        )
        candidates = self._candidates(choice)
        if candidates is None:
            return choice
        sites = sorted(site for site in candidates if not choice.objections(site))
        if others := [site for site in sites if site not in asked.avoid]:
            return replace(choice, sites=tuple(others), avoided=asked.avoid)
        return replace(choice, sites=tuple(sites))

    def _candidates(self, choice: SiteChoice) -> set[str] | None:
        for sites in (choice.data, choice.gpu_sites):
            if sites is not None:
                return set(sites)
        named = {entry for entry in choice.whitelist if "*" not in entry}
        patterns = [entry for entry in choice.whitelist if "*" in entry]
        if named and not patterns:
            return named
        if self.pool_is_known and not any(_unmatched(patterns, self.known)):
            return named | self.known
        return None

    def _check(self, whitelist: tuple[str, ...], blacklist: tuple[str, ...]) -> None:
        if (whitelist, blacklist) in self._checked:
            return
        self._checked.add((whitelist, blacklist))
        check_site_lists(self._services, whitelist, blacklist)
        names = {*self.known, *self.banned, *whitelist, *blacklist}
        wanted = {
            name for name in names if is_listed(name, whitelist) and not (self.pool_is_known and "*" in name)
        }
        if overlap := wanted & self.banned:
            self.warnings.append(
                f"The whitelist names sites in the global blacklist, which wins: {some_of(overlap, 20)}. "
                "Set Site.ignoreGlobalBlacklist to use them all the same."
            )
        if overlap := {site for site in wanted - self.banned if is_listed(site, blacklist)}:
            self.warnings.append(
                f"Sites are in both the blacklist and the whitelist, which wins: {some_of(overlap, 20)}."
            )
        settings = self._services.settings
        if (
            settings.collector is None
            and settings.uses_local_pool
            and (unknown := list(_unmatched((*whitelist, *blacklist), self.known)))
        ):
            self.warnings.append(
                f"The local pool has no site {some_of(unknown)}; it has {some_of(self.known)}. "
                "`taskworker run` ignores the names of grid sites."
            )


def as_regexp(entries: Iterable[str]) -> str:
    """Return a pattern for ClassAd's regexp(). It has no backslash, so both ad syntaxes read it alike."""
    options = (re.sub(r"\*+", ".*", re.sub(r"[.+]", r"[\g<0>]", entry)) for entry in sorted(entries))
    return f"^({'|'.join(options)})$"


def _catalog(services: "Services") -> SiteCatalog:
    return services.plugin(SITE_CATALOGS, services.settings.sites.catalog)


def is_listed(site: str, entries: Iterable[str]) -> bool:
    return any(fnmatchcase(site, entry) if "*" in entry else site == entry for entry in entries)


def _unmatched(entries: Iterable[str], known: frozenset[str]) -> Iterator[str]:
    return (e for e in entries if e not in known and not any(fnmatchcase(site, e) for site in known))


def _hint(entry: str, known: frozenset[str]) -> str:
    spelling = {site.lower(): site for site in known}
    close = [site for lowered, site in sorted(spelling.items()) if fnmatchcase(lowered, entry.lower())]
    if close:
        return f"Letter case matters: did you mean {some_of(close, 3)}?"
    if close := difflib.get_close_matches(entry.lower(), spelling, n=1, cutoff=0.85):
        return f"Did you mean {spelling[close[0]]}?"
    return f"Known sites: {some_of(known, 12)}."
