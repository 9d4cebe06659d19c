"""The site catalogue that is written in the settings."""

from collections.abc import Mapping, Sequence

from worker.api import Services, SiteCatalog, local_elements


class StaticSites(SiteCatalog):
    """Knows the sites that are named or described in the settings, and the local pool's if that is used."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        sites = self.settings.sites
        elements = (*sites.elements.values(), *local_elements(self.settings).values())
        known = {*sites.names, *(element.site for element in elements)}
        self._known = frozenset(known)
        # If the settings list no sites, `plan` may be checking a task for another pool, with unknown sites.
        self.complete = bool(sites.names) or sites.local_pool or (sites.descriptions_complete and bool(known))

    def processing_sites(self) -> frozenset[str]:
        return self._known

    def storage_map(self) -> Mapping[str, Sequence[str]]:
        return {site: (site,) for site in self._known} | self.settings.sites.storage

    def banned_sites(self) -> frozenset[str]:
        return frozenset(self.settings.sites.banned)
