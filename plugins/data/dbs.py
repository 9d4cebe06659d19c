"""CMS datasets: files and lumis from DBS, their places from Rucio, and sites from the site catalogue."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

import httpx

from plugins.data.choosing import chosen_blocks, chosen_files, refuse_options, without, without_orphans
from plugins.data.dbs_reader import DbsReader
from plugins.data.rucio import Copies, Did, Rucio
from plugins.data.secondary import LumiIndex
from plugins.data.web import WebService, for_each
from worker.contracts.data import DataCatalog, Found
from worker.contracts.registry import SITE_CATALOGS
from worker.errors import Refuse
from worker.https import https_client
from worker.model.base import LumiRanges, replace
from worker.model.dataset import DataFile, Dataset, some_of
from worker.model.request import DataRequest
from worker.services import Services
from worker.settings.data import DataSettings
from worker.store.artifacts import Artifacts

T = TypeVar("T")

DATASET_NAME = re.compile(r"(/[A-Za-z0-9][A-Za-z0-9_.-]{0,254}){3}")
CONTAINER_NAME = re.compile(r"(\w[\w.-]{0,63}):((?!.*\.\.)/?\w[\w./#-]{0,499})", re.ASCII)
GLOBAL = "global"


class DbsCatalog(DataCatalog):
    remote = True

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        name = (data.dataset or "").strip()
        with https_client(self.settings.tls, self.settings.data.request_deadline_s) as client:
            lookup = _Lookup(data, client, self.services)
            container = CONTAINER_NAME.fullmatch(name)
            dataset = lookup.container(Did(*container.groups())) if container else lookup.dataset(name)
        return Found(dataset, lookup.warnings)


def dbs_instance(wanted: str | None, settings: DataSettings) -> str:
    """Return the allowed instance that a task means. Of a URL only the path counts, never the host."""
    if not settings.dbs_instances:
        raise Refuse(
            "Data.inputDataset cannot be looked up, as this service has no DBS (the setting "
            "data.dbs_instances). List the files in Data.userInputFiles or Data.catalog."
        )
    spelling = _path_of(wanted or GLOBAL)
    for name, url in settings.dbs_instances.items():
        if spelling in (name.lower(), _path_of(url)):
            return name
    raise Refuse(
        f"Data.inputDBS {wanted or GLOBAL!r:.200} is not one of {', '.join(settings.dbs_instances)}."
    )


def _path_of(url: str) -> str:
    return re.sub("^https?://[^/]*", "", url.strip().lower()).strip("/")


class _Lookup:
    """One task's questions to DBS and Rucio."""

    def __init__(self, data: DataRequest, client: httpx.Client, services: Services) -> None:
        self.data = data
        self.client = client
        self.services = services
        self.settings = services.settings.data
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
        blocks = chosen_blocks(data, self._blocks(name, "inputDataset"))
        listed, invalid = self._files(name, blocks)
        files = self._noted(without(chosen_files(data, listed), invalid, "marked invalid in DBS"))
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
        return Dataset(files=self._at_sites(files, self._on_disk(container.name, copies)), lumis_known=False)

    def _blocks(self, name: str, field: str) -> list[str]:
        if not DATASET_NAME.fullmatch(name):
            raise Refuse(
                f"Data.{field} {name!r:.200} is not a dataset's name, such as /Muon0/Run2024C-v1/MINIAOD."
            )
        access = self.dbs.access_type(name)
        if access is None:
            hint = " USER datasets are usually in phys03: set Data.inputDBS." * name.endswith("/USER")
            raise Refuse(f"Data.{field} {name} is not in the DBS instance {self.instance}.{hint}")
        if access != "VALID":
            if not self.data.allow_invalid:
                raise Refuse(
                    f"Data.{field} {name} is {access}, not VALID. "
                    "To run on its valid files, set Data.allowNonValidInputDataset = true."
                )
            self.warnings.append(f"{name} is {access}, not VALID. Only its valid files are read.")
        return self.dbs.blocks(name)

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

    def _storage(self, name: str, files: list[DataFile]) -> dict[str, frozenset[str]]:
        """Return the storage nodes from which each block of `files` can be read."""
        if name.endswith("/USER") and self.instance != GLOBAL:
            origins = self._per_block(self.dbs.origins, files)
            return self._on_disk(name, {block: Copies(frozenset(nodes)) for block, nodes in origins.items()})
        rucio, scope = self.rucio, self.settings.rucio_scope
        return self._on_disk(name, self._per_block(lambda block: rucio.copies(Did(scope, block)), files))

    def _on_disk(self, name: str, copies: dict[str, Copies]) -> dict[str, frozenset[str]]:
        ignored = frozenset(self.settings.ignored_storage)
        storage = {block: held.disk - ignored for block, held in copies.items()}
        lacking = {block: copies[block] for block, nodes in storage.items() if not nodes}
        if closed := ignored & {node for held in lacking.values() for node in held.disk}:
            self.warnings.append(f"Jobs cannot read from {some_of(closed)}.")
        taped = [block for block, held in lacking.items() if held.tape]
        partial = {block: nodes for block, held in lacking.items() if (nodes := held.incomplete - ignored)}
        if not self.data.partial_dataset:
            partial = {}
        if taped:
            tapes = some_of({node for block in taped for node in copies[block].tape})
            where = f"{len(taped)} of {len(copies)} block(s) of {name} are complete only on tape, at {tapes}"
            any_on_disk = any(storage.values()) or any(held.incomplete - ignored for held in lacking.values())
            if not (any_on_disk and self.data.partial_dataset):
                other_way = ", or set Data.partialDataset = true to run on what is on disk" * any_on_disk
                raise Refuse(
                    f"{where}: {some_of(taped, 3)}. Have them recalled with a Rucio rule{other_way}.",
                    "on_tape",
                )
            self.warnings.append(f"{where}. As Data.partialDataset is set, only what is on disk is read.")
        if partial:
            self.warnings.append(
                f"{len(partial)} block(s) are only partly on disk, so some jobs may not find their files: "
                f"{some_of(partial, 3)}."
            )
        return storage | partial

    def _at_sites(self, files: list[DataFile], storage: dict[str, frozenset[str]]) -> list[DataFile]:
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
