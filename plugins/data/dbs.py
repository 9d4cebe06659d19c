"""CMS datasets: files and lumis from DBS, their places from Rucio, and sites from the site catalogue."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import httpx

from plugins.data.choosing import (
    chosen_blocks,
    chosen_files,
    in_blocks,
    refuse_options,
    without,
    without_orphans,
)
from plugins.data.dbs_reader import DbsReader
from plugins.data.endpoints import Endpoint, finding
from plugins.data.names import CONTAINER_NAME, DATASET_NAME, GLOBAL, dbs_instance, nearest, not_a_dataset
from plugins.data.on_disk import Storage, on_disk
from plugins.data.rucio import Copies, Rucio
from plugins.data.rucio_client import Did
from plugins.data.secondary import LumiIndex
from plugins.data.settings import DataSettings
from plugins.data.web import WebService, for_each
from plugins.data.web_errors import Malformed
from worker.api import (
    SITE_CATALOGS,
    Artifacts,
    DataCatalog,
    DataFile,
    DataRequest,
    Dataset,
    Fail,
    Finding,
    Found,
    LumiRanges,
    Refuse,
    Retry,
    Services,
    https_client,
    replace,
    some_of,
)

T = TypeVar("T")


class DbsCatalog(DataCatalog):
    remote = True

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        name = (data.dataset or "").strip()
        with https_client(self.settings.tls, self.settings.of(DataSettings).request_deadline_s) as client:
            lookup = _Lookup(data, client, self.services)
            container = CONTAINER_NAME.fullmatch(name)
            dataset = lookup.container(Did(*container.groups())) if container else lookup.dataset(name)
        return Found(dataset, lookup.warnings)

    def findings(self) -> Iterator[Finding]:
        data = self.settings.of(DataSettings)
        endpoints = [
            Endpoint(f"dbs {name}", f"data.dbs_instances.{name}", f"{url.rstrip('/')}/serverinfo")
            for name, url in data.dbs_instances.items()
        ]
        if data.rucio_url:
            login = f"{(data.rucio_auth_url or data.rucio_url).rstrip('/')}/auth/x509"
            account = {"X-Rucio-Account": data.rucio_account}
            endpoints.append(Endpoint("rucio", "data.rucio_url", f"{data.rucio_url.rstrip('/')}/ping"))
            endpoints.append(Endpoint("rucio login", "data.rucio_auth_url and rucio_account", login, account))
        return (finding(endpoint, self.settings) for endpoint in endpoints)


class _Lookup:
    """One task's questions to DBS and Rucio."""

    def __init__(self, data: DataRequest, client: httpx.Client, services: Services) -> None:
        self.data = data
        self.client = client
        self.services = services
        self.settings = services.settings.of(DataSettings)
        self.warnings: list[str] = []

    @cached_property
    def instance(self) -> str:
        return dbs_instance(self.data.dbs_url, self.settings)

    @cached_property
    def dbs(self) -> DbsReader:
        url, deadline = self.settings.dbs_instances[self.instance], self.settings.request_deadline_s
        return DbsReader(WebService("DBS", url, self.client, deadline, {"Accept": "application/json"}))

    @cached_property
    def rucio(self) -> Rucio:
        return Rucio(self.client, self.settings)

    def dataset(self, name: str) -> Dataset:
        data = self.data
        if data.secondary_dataset:
            refuse_options("Data.secondaryInputDataset", useParent=data.use_parent)
        known = self._blocks(name, "inputDataset")
        blocks = chosen_blocks(data, known)
        # Only the whole list tells a named file of another block from a mistake.
        listed, invalid = self._files(name, sorted(known) if data.user_files else blocks)
        found = in_blocks(chosen_files(data, listed), blocks)
        files = self._noted(without(found, invalid, "marked invalid in DBS"))
        files = self._at_sites(files, self._storage(name, files))
        by_lumi = data.splitting.lower() != "filebased" or data.lumi_mask is not None or data.run_ranges
        lumis_known = bool(by_lumi or data.secondary_dataset)
        if lumis_known:
            files = self._with_lumis(files)
        if data.secondary_dataset:
            files = self._with_secondary(files, data.secondary_dataset.strip())
        elif data.use_parent:
            parents = self._per_block(self.dbs.parents, (file for file in files if file.sites != ()))
            files = [replace(file, parents=parents.get(file.block, {}).get(file.lfn, ())) for file in files]
            files = self._noted(without_orphans(Found(Dataset(files=files))))
        return Dataset(files=files, lumis_known=lumis_known)

    def container(self, container: Did) -> Dataset:
        data = self.data
        refuse_options(
            "a Rucio container", useParent=data.use_parent, secondaryInputDataset=data.secondary_dataset
        )
        dids = {block.name: block for block in self.rucio.blocks(container)}
        listed = self._each(lambda block: self.rucio.files(dids[block]), chosen_blocks(data, dids))
        # A file may be in several blocks of one container.
        unique = {
            row.name: DataFile(lfn=row.name, block=block, events=row.events or 0, size=row.bytes or 0)
            for block, rows in listed.items()
            for row in rows
        }
        files = self._noted(chosen_files(data, list(unique.values())))
        copies = self._per_block(lambda block: self.rucio.copies(dids[block]), files)
        # CRAB never recalls a container: it runs on the blocks that are on disk.
        storage = self._on_disk(container.name, copies, skip_tape=True)
        return Dataset(files=self._at_sites(files, storage), lumis_known=False)

    def _blocks(self, name: str, field: str) -> list[str]:
        if not DATASET_NAME.fullmatch(name):
            raise not_a_dataset(field, name)
        try:
            access = self.dbs.access_type(name)
        except Malformed:  # Each DBS has rules of its own for names.
            raise not_a_dataset(field, name) from None
        if access is None:
            raise Refuse(f"Data.{field} {name} is not in the DBS instance {self.instance}.{self._hint(name)}")
        if access != "VALID":
            if not self.data.allow_invalid:
                raise Refuse(
                    f"Data.{field} {name} is {access}, not VALID. "
                    "To run on its valid files, set Data.allowNonValidInputDataset = true."
                )
            self.warnings.append(f"{name} is {access}, not VALID. Only its valid files are read.")
        return self.dbs.blocks(name)

    def _hint(self, name: str) -> str:
        """Guess why DBS does not have a dataset."""
        if name.endswith("/USER") and self.instance == GLOBAL:
            return " USER datasets are usually in phys03: set Data.inputDBS."
        if not name.endswith("/USER") and self.instance != GLOBAL:
            return " All but USER datasets are usually in global: remove Data.inputDBS."
        with suppress(Retry, Fail):
            if likely := nearest(name, self.dbs.siblings(name)):
                return f" Did you mean {likely}?"
        return ""

    def _files(self, name: str, blocks: list[str]) -> tuple[list[DataFile], set[str]]:
        """Return the files of some blocks, and the names of the invalid ones among them."""
        files, invalid = [], set()
        for block, rows in self._each(self.dbs.files, blocks).items():
            for row in sorted(rows, key=lambda row: row.logical_file_name):
                lfn = row.logical_file_name
                files.append(
                    DataFile(lfn=lfn, block=block, events=row.event_count or 0, size=row.file_size or 0)
                )
                if not row.is_file_valid:
                    invalid.add(lfn)
        if not files:
            raise Refuse(f"DBS lists no files in {name}.", "no_jobs")
        return files, invalid

    def _storage(self, name: str, files: list[DataFile]) -> Storage:
        """Return the storage nodes from which each block of `files` can be read."""
        if name.endswith("/USER") and self.instance != GLOBAL:
            origins = self._per_block(self.dbs.origins, files)
            return self._on_disk(name, {block: Copies(frozenset(nodes)) for block, nodes in origins.items()})
        rucio, scope = self.rucio, self.settings.rucio_scope
        return self._on_disk(name, self._per_block(lambda block: rucio.copies(Did(scope, block)), files))

    def _on_disk(self, name: str, copies: dict[str, Copies], *, skip_tape: bool = False) -> Storage:
        ignored, partial = self.settings.ignored_storage, self.data.partial_dataset
        storage, warnings = on_disk(name, copies, ignored, partial=partial, skip_tape=skip_tape)
        self.warnings += warnings
        return storage

    def _at_sites(self, files: list[DataFile], storage: Storage) -> list[DataFile]:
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
                "Data.ignoreLocality = true lets jobs read from afar."
            )
        return [replace(file, sites=sites[file.block]) for file in files]

    def _with_lumis(self, files: list[DataFile]) -> list[DataFile]:
        """Blocks that cannot run get theirs too, so that the report can list them as missing."""
        needed = {file.block for file in files if file.sites != ()}
        limit = self.settings.max_block_lumis

        def lumis_of(block: str) -> dict[str, LumiRanges]:
            size = self.dbs.lumi_count(block)
            if size > limit and block in needed:
                raise Refuse(
                    f"Block {block} has {size:,} lumis; the limit is {limit:,}. Use FileBased splitting "
                    "without lumiMask, runRange and secondaryInputDataset, or choose other inputBlocks."
                )
            return self.dbs.lumis(block) if size <= limit else {}

        lumis = self._per_block(lumis_of, files)
        return [replace(file, lumis=lumis[file.block].get(file.lfn, {})) for file in files]

    def _with_secondary(self, files: list[DataFile], name: str) -> list[DataFile]:
        listed, invalid = self._files(name, self._blocks(name, "secondaryInputDataset"))
        others = self._with_lumis([file for file in listed if file.lfn not in invalid])
        index = LumiIndex(others)
        files = [replace(file, parents=index.files_with(file.lumis)) for file in files]
        runnable = [file for file in files if file.sites != ()]
        wanted = {other for file in runnable for other in file.parents}
        others = [other for other in others if other.lfn in wanted]
        storage = self._storage(name, others)
        readable = {other.lfn for other in others if storage[other.block]}
        alone = {file.lfn for file in runnable if not file.parents or not readable.issuperset(file.parents)}
        return self._noted(without(Found(Dataset(files=files)), alone, f"whose lumis no disk has in {name}"))

    def _noted(self, found: Found) -> list[DataFile]:
        self.warnings += found.warnings
        return found.dataset.files

    def _per_block(self, ask: Callable[[str], T], files: Iterable[DataFile]) -> dict[str, T]:
        return self._each(ask, sorted({file.block for file in files}))

    def _each(self, ask: Callable[[str], T], blocks: list[str]) -> dict[str, T]:
        return for_each(ask, blocks, self.settings.concurrent_requests)
