"""Site catalogues."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from worker.contracts.base import Plugin


class SiteCatalog(Plugin, ABC):
    """Knows which sites exist. Its methods raise Retry while its source cannot be reached."""

    complete: bool = True
    """Whether it knows all sites, so that an unknown name can be refused."""

    @abstractmethod
    def processing_sites(self) -> frozenset[str]: ...

    @abstractmethod
    def storage_map(self) -> Mapping[str, Sequence[str]]:
        """Return, for each storage node, the processing sites that read from it."""

    @abstractmethod
    def banned_sites(self) -> frozenset[str]:
        """Return the global blacklist."""
