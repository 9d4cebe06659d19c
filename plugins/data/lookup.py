"""The base class for looking up a DBS dataset or a Rucio container."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

import httpx

from plugins.data.on_disk import Storage, on_disk
from plugins.data.rucio import Copies, Rucio
from plugins.data.settings import DataSettings
from plugins.data.web import for_each
from worker.api import SITE_CATALOGS, DataFile, DataRequest, Found, Services, some_of

T = TypeVar("T")


class Lookup:
    """Looks up one task's input, and gathers the warnings."""

    def __init__(self, data: DataRequest, client: httpx.Client, services: Services) -> None:
        self.data = data
        self.client = client
        self.services = services
        self.settings = services.settings.of(DataSettings)
        self.warnings: list[str] = []

    @cached_property
    def rucio(self) -> Rucio:
        return Rucio(self.client, self.settings)

    def _on_disk(self, name: str, copies: dict[str, Copies]) -> Storage:
        ignored, partial = self.settings.ignored_storage, self.data.partial_dataset
        storage, warnings = on_disk(name, copies, ignored, partial=partial)
        self.warnings += warnings
        return storage

    def _sites(self, storage: Storage) -> dict[str, tuple[str, ...] | None]:
        """Return where each block can be processed."""
        readers = self.services.plugin(SITE_CATALOGS, self.services.settings.sites.catalog).storage_map()
        sites: dict[str, tuple[str, ...] | None] = {}
        unmapped: set[str] = set()
        for block, nodes in storage.items():
            sites[block] = tuple(sorted({site for node in nodes for site in readers.get(node, ())}))
            if nodes and not sites[block]:
                if self.data.ignore_locality:
                    sites[block] = None
                else:
                    unmapped |= nodes
        if unmapped:
            self.warnings.append(
                f"No processing site reads from {some_of(unmapped)}. "
                "Set Data.ignoreLocality = true to let jobs at other sites read the files remotely."
            )
        return sites

    def _files_of(self, found: Found) -> list[DataFile]:
        self.warnings += found.warnings
        return found.dataset.files

    def _per_block(self, ask: Callable[[str], T], files: Iterable[DataFile]) -> dict[str, T]:
        return self._each(ask, sorted({file.block for file in files}))

    def _each(self, ask: Callable[[str], T], blocks: list[str]) -> dict[str, T]:
        return for_each(ask, blocks, self.settings.concurrent_requests)
