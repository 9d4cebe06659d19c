"""CMS datasets: files and lumis from DBS, their storage from Rucio, and sites from the site catalogue."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from operator import itemgetter

from plugins.data.dbs_client import (
    CONTAINER_NAME,
    DATASET_NAME,
    GLOBAL,
    DbsReader,
    dbs_instance,
    is_in_rucio,
    nearest,
    not_a_dataset,
)
from plugins.data.lookup import ContainerLookup, Lookup
from plugins.data.rucio import Copies
from plugins.data.rucio_client import Did
from plugins.data.rules import pin
from plugins.data.selection import (
    chosen_blocks,
    chosen_files,
    files_without_lumis,
    files_without_parents,
    in_blocks,
    refuse_options,
    without,
)
from plugins.data.tape.policy import OnTape, RecallRequest, recall_request
from plugins.data.tape.recall import with_recall
from plugins.data.web import Endpoint, Malformed, WebService, finding
from plugins.settings import DataSettings
from worker.api import (
    Artifacts,
    Context,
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
    https_client,
    replace,
    usable_input,
)
from worker.api import lumis as lumi_sets


class LumiIndex:
    """Finds the files of a secondary dataset that hold given lumis."""

    def __init__(self, files: Iterable[DataFile]) -> None:
        self._pieces: dict[int, list[tuple[int, int, str]]] = {}
        for file in files:
            for run, ranges in file.lumis.items():
                self._pieces.setdefault(run, []).extend((first, last, file.lfn) for first, last in ranges)
        for pieces in self._pieces.values():
            pieces.sort()
        # Ranges may overlap, so their ends are not sorted. The running maximum is, and can be bisected.
        self._reach = {
            run: list(accumulate(map(itemgetter(1), pieces), max)) for run, pieces in self._pieces.items()
        }

    def files_with(self, lumis: LumiRanges) -> tuple[str, ...]:
        names: set[str] = set()
        for run in lumis.keys() & self._pieces.keys():
            pieces = self._pieces[run]
            for first, last in lumis[run]:
                start = bisect_left(self._reach[run], first)
                stop = bisect_right(pieces, last, key=itemgetter(0))
                names.update(name for _, end, name in pieces[start:stop] if end >= first)
        return tuple(sorted(names))


class DbsLookup(Lookup):
    to_recall: RecallRequest | None = None
    """Set by `found` if blocks must be recalled from tape before the dataset can be read."""

    @cached_property
    def instance(self) -> str:
        return dbs_instance(self.data.dbs_url, self.settings)

    @cached_property
    def dbs(self) -> DbsReader:
        url, deadline = self.settings.dbs_instances[self.instance], self.settings.request_deadline_s
        return DbsReader(WebService("DBS", url, self.client, deadline, {"Accept": "application/json"}))

    def found(self, name: str) -> Found:
        data = self.data
        if data.secondary_dataset:
            refuse_options("Data.secondaryInputDataset", useParent=data.use_parent)
        known = self._blocks(name, "inputDataset")
        blocks = chosen_blocks(data, known)
        # With userInputFiles, list every block: a named file may be outside inputBlocks, or not exist at all.
        listed, invalid, empty = self._files(name, sorted(known) if data.user_files else blocks)
        found = in_blocks(chosen_files(data, listed), blocks)
        why = "marked invalid in DBS"
        # Invalid files are normally dropped. One that the user has named counts as unreadable instead.
        files = self._files_of(found if data.user_files else without(found, invalid, why))
        unusable = {file.lfn: why for file in files if file.lfn in invalid}
        located = {file.lfn: file for file in self._located(name, [f for f in files if f.lfn not in invalid])}
        files = [located.get(file.lfn) or replace(file, sites=()) for file in files]
        by_lumi = data.splitting.lower() != "filebased" or data.lumi_mask is not None or data.run_ranges
        lumis_known = bool(by_lumi or data.secondary_dataset)
        if lumis_known:
            files = self._with_lumis(files)
            unusable |= files_without_lumis(data, files, empty)
        secondary_lumis: dict[str, LumiRanges] = {}
        if data.secondary_dataset:
            matched = self._with_secondary(files, data.secondary_dataset.strip(), empty)
            files, secondary_lumis = matched.dataset.files, matched.dataset.secondary_lumis
            unusable |= matched.unusable
        elif data.use_parent:
            parents = self._per_block(self.dbs.parents, (file for file in files if file.sites != ()))
            files = [replace(file, parents=parents.get(file.block, {}).get(file.lfn, ())) for file in files]
            unusable |= files_without_parents(files)
        dataset = Dataset(files=files, lumis_known=lumis_known, secondary_lumis=secondary_lumis)
        return Found(dataset, self.warnings, unusable)

    def _blocks(self, name: str, field: str) -> list[str]:
        if not DATASET_NAME.fullmatch(name):
            raise not_a_dataset(field, name)
        try:
            access = self.dbs.access_type(name)
        except Malformed:  # A DBS server may have stricter rules for names than ours.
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

    def _files(self, name: str, blocks: list[str]) -> tuple[list[DataFile], set[str], set[str]]:
        """Return the files of some blocks, the names of the invalid ones, and of those without events."""
        files, invalid, empty = [], set(), set()
        for block, rows in self._each(self.dbs.files, blocks).items():
            for row in sorted(rows, key=lambda row: row.logical_file_name):
                lfn = row.logical_file_name
                files.append(
                    DataFile(lfn=lfn, block=block, events=row.event_count or 0, size=row.file_size or 0)
                )
                if not row.is_file_valid:
                    invalid.add(lfn)
                if row.event_count == 0:
                    empty.add(lfn)
        if not files:
            raise Refuse(f"DBS lists no files in {name}.", "no_jobs")
        return files, invalid, empty

    def _copies(self, name: str, files: list[DataFile]) -> dict[str, Copies]:
        if not is_in_rucio(name, self.instance):
            origins = self._per_block(self.dbs.origins, files)
            return {block: Copies(frozenset(nodes)) for block, nodes in origins.items()}
        rucio, scope = self.rucio, self.settings.rucio_scope
        return self._per_block(lambda block: rucio.copies(Did(scope, block)), files)

    def _located(self, name: str, files: list[DataFile]) -> list[DataFile]:
        """Set each file's sites. A block that awaits a recall may arrive anywhere, so it gets None."""
        copies = self._copies(name, files)
        self.to_recall = recall_request(name, copies, self.data, self.settings)
        awaited = set(self.to_recall.on_tape if self.to_recall else ())
        sites = self._sites(self._on_disk(name, {b: held for b, held in copies.items() if b not in awaited}))
        return [replace(file, sites=None if file.block in awaited else sites[file.block]) for file in files]

    def _with_lumis(self, files: list[DataFile]) -> list[DataFile]:
        """Add the lumis from DBS, also to blocks that no site can read: `report` lists those as missing."""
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

    def _with_secondary(self, files: list[DataFile], name: str, empty: set[str]) -> Found:
        """Set each file's parents to the files of the secondary dataset that share its selected lumis."""
        listed, invalid, _ = self._files(name, self._blocks(name, "secondaryInputDataset"))
        others = self._with_lumis([file for file in listed if file.lfn not in invalid])
        index, selection = LumiIndex(others), lumi_sets.Selection(self.data.lumi_mask, self.data.run_ranges)
        files = [replace(file, parents=index.files_with(selection.of(file.lumis))) for file in files]
        runnable = [file for file in files if file.sites != ()]
        wanted = {other for file in runnable for other in file.parents}
        others = [other for other in others if other.lfn in wanted]
        storage = self._on_disk(name, self._copies(name, others))
        readable = {other.lfn: other.lumis for other in others if storage[other.block]}

        def is_matched(file: DataFile) -> bool:
            if not file.lumis:
                return file.lfn in empty
            if not all(other in readable for other in file.parents):
                return False
            return not lumi_sets.difference(
                selection.of(file.lumis), lumi_sets.union(readable[other] for other in file.parents)
            )

        why = f"whose lumis are not on disk in {name}"
        unmatched = {file.lfn: why for file in runnable if not is_matched(file)}
        return Found(Dataset(files=files, secondary_lumis=readable), unusable=unmatched)


class DbsCatalog(DataCatalog):
    remote = True

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        name = (data.dataset or "").strip()
        with https_client(self.settings.tls, self.settings.of(DataSettings).request_deadline_s) as client:
            if container := CONTAINER_NAME.fullmatch(name):
                return ContainerLookup(data, client, self.services).found(Did(*container.groups()))
            lookup = DbsLookup(data, client, self.services)
            found = lookup.found(name)
        # Raised only after the whole lookup, so that a task which DBS's answers refuse recalls nothing.
        if lookup.to_recall:
            raise OnTape(lookup.to_recall, found)
        return found

    def provide(self, context: Context) -> Found:
        def discover() -> Found:
            try:
                return self.discover(context.request.data, context.artifacts)
            except OnTape as on_tape:
                # Raises Refuse now if the task would be refused after the recall.
                usable_input(context, on_tape.found)
                raise

        return with_recall(context, discover)

    def keep(self, context: Context, dataset: Dataset) -> list[str]:
        return pin(context, dataset)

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
            for key, own in (("recall", data.recall), ("pin", data.pin)):
                if own.enabled:
                    account = {"X-Rucio-Account": own.account}
                    endpoints.append(Endpoint(f"rucio {key}", f"data.{key}.account", login, account))
        return (finding(endpoint, self.settings) for endpoint in endpoints)
