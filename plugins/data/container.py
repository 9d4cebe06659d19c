"""Looks up an input that is a Rucio container or block. Its files and their sites both come from Rucio."""

from collections import Counter

from plugins.data.choosing import chosen_blocks, chosen_files, refuse_options
from plugins.data.lookup import Lookup
from plugins.data.rucio_client import Did
from worker.api import DataFile, Dataset, Found, Refuse, replace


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
