"""The site catalogue that is written in the settings."""

from collections.abc import Mapping, Sequence

from worker.contracts.sites import SiteCatalog
from worker.services import Services
from worker.stack.slots import LOCAL_SITES, uses_local_pool


class StaticSites(SiteCatalog):
    """Knows the sites that are named or described in the settings, and the local pool's if that is used."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        sites = self.settings.sites
        known = {*sites.names, *(element.site for element in sites.elements.values())}
        if uses_local_pool(self.settings):
            known.update(site.name for site in LOCAL_SITES)
        self._known = frozenset(known)
        # A dry run without settings may be of a task that is meant for another pool.
        self.complete = bool(sites.names) or sites.local_pool or (sites.descriptions_complete and bool(known))

    def processing_sites(self) -> frozenset[str]:
        return self._known

    def storage_map(self) -> Mapping[str, Sequence[str]]:
        return {site: (site,) for site in self._known} | self.settings.sites.storage

    def banned_sites(self) -> frozenset[str]:
        return frozenset(self.settings.sites.banned)
