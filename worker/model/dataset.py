"""A task's input, as a data catalogue found it."""

from collections.abc import Collection

from worker.model.base import Format, Frozen, LumiRanges

DATASET = "dataset"
"""The key of a task's Dataset in `record.artifacts`."""


class DataFile(Frozen, frozen=True, kw_only=True, gc=False):
    """An input file."""

    lfn: str
    block: str = ""
    events: int = 0
    size: int = 0
    sites: tuple[str, ...] | None = None
    """Sorted processing sites. None if it can be read anywhere; empty if no job can read it."""
    lumis: LumiRanges = {}
    """Sorted and merged ranges, in order of run, with no empty run."""
    parents: tuple[str, ...] = ()
    """Files to read beside it: its parents, or the secondary dataset's files with the same lumis."""


class Dataset(Frozen, frozen=True, kw_only=True):
    """A task's input."""

    _format = Format(3)

    files: list[DataFile] = []
    """No two have the same name."""
    lumis_known: bool = True
    """False if the catalogue did not look for lumis. Otherwise a file without any has none."""
    in_given_order: bool = False
    """Whether totalUnits takes the first files of this list, instead of the first by name."""
    secondary_lumis: dict[str, LumiRanges] = {}
    """The lumis of the secondary dataset's files. A job gets only those that share a lumi with it."""
    excluded: list[DataFile] = []
    """The files that Data.excludeFiles has taken out of `files`."""


def some_of(names: Collection[str], limit: int = 10) -> str:
    """Return names of files or blocks for a message."""
    shown = ", ".join(sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
