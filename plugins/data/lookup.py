"""The base class for looking up an input in DBS or Rucio, and the lookup of a Rucio container."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

import httpx

from plugins.data.rucio import Copies, Rucio, Storage, on_disk
from plugins.data.rucio_client import Did
from plugins.data.selection import chosen_blocks, chosen_files, refuse_options
from plugins.data.web import for_each
from plugins.settings import DataSettings
from worker.api import (
    SITE_CATALOGS,
    DataFile,
    DataRequest,
    Dataset,
    Found,
    Refuse,
    Services,
    replace,
    some_of,
)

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


class ContainerLookup(Lookup):
    """Looks up a Rucio container or block. Its files and their storage both come from Rucio."""

    def found(self, container: Did) -> Found:
        data = self.data
        refuse_options(
            "a Rucio container", useParent=data.use_parent, secondaryInputDataset=data.secondary_dataset
        )
        dids = _by_name(self.rucio.blocks(container))
        listed = [
            DataFile(lfn=row.name, block=block, events=row.events or 0, size=row.bytes or 0)
            for block, rows in self._each(
                lambda b: self.rucio.files(dids[b]), chosen_blocks(data, dids)
            ).items()
            for row in rows
        ]
        if not listed:
            raise Refuse(
                f"Rucio lists no files in {container}. Name a container or block that has some.", "no_jobs"
            )
        chosen = self._files_of(chosen_files(data, list({file.lfn: file for file in listed}.values())))
        wanted = {file.lfn for file in chosen}
        listed = [file for file in listed if file.lfn in wanted]
        copies = self._per_block(lambda block: self.rucio.copies(dids[block]), listed)
        # Drop a block that is not on disk if the blocks on disk have all its files.
        ignored = self.settings.ignored_storage
        on_disk = {block for block, held in copies.items() if held.disk.difference(ignored)}
        at_hand = {file.lfn for file in listed if file.block in on_disk}
        listed = [file for file in listed if file.block in on_disk or file.lfn not in at_hand]
        copies = {file.block: copies[file.block] for file in listed}
        # As in CRAB, a container is never recalled.
        sites = self._sites(self._on_disk(container.name, copies))
        # A file may be in several blocks. It is read once, if possible from a block that some site can read.
        best = {file.lfn: file for file in sorted(listed, key=lambda file: sites[file.block] != ())}
        files = [replace(best[file.lfn], sites=sites[best[file.lfn].block]) for file in chosen]
        return Found(Dataset(files=files, lumis_known=False), self.warnings)


def _by_name(blocks: list[Did]) -> dict[str, Did]:
    """Key the blocks by name, or by `scope:name` where two scopes have the same name."""
    bearers = Counter(block.name for block in blocks)
    return {block.name if bearers[block.name] == 1 else str(block): block for block in blocks}
