"""Site catalogues."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from worker.contracts.base import Plugin


class SiteCatalog(Plugin, ABC):
    """Knows which sites exist. Raises Retry while it cannot say."""

    complete: bool = True
    """Whether a name that it does not know is certainly no site."""

    @abstractmethod
    def processing_sites(self) -> frozenset[str]: ...

    @abstractmethod
    def storage_map(self) -> Mapping[str, Sequence[str]]:
        """Storage node to the processing sites that read from it."""

    @abstractmethod
    def banned_sites(self) -> frozenset[str]:
        """The global blacklist."""
