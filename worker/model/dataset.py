"""A task's input, as a data catalogue found it."""

from collections.abc import Collection

from worker.model.base import ArtifactRef, Format, Frozen, LumiRanges

DATASET = "dataset"
"""The key of a task's Dataset in `record.artifacts`."""


class Origin(Frozen, frozen=True, kw_only=True, gc=False):
    """The accepted attempt that has made an input file of a chained task."""

    task: str
    job: str
    round: int
    output: str
    """The file's name in that task's outputFiles."""
    place: str
    """Its LFN, its path in that task's folder, or its name in `result`."""
    result: ArtifactRef | None = None
    """Set if it came back through the schedd."""
    adler32: str
    events: int | None = None
    lumis: LumiRanges = {}
    inputs: tuple[str, ...] = ()
    """These three are as `taskworker outputs` lists them."""

    def is_like(self, file: "DataFile | None") -> bool:
        """Whether the same attempt has made `file`."""
        other = file and file.origin
        return other is not None and all(
            getattr(self, field) == getattr(other, field) for field in ("task", "job", "round", "adler32")
        )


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
    origin: Origin | None = None
    """Set if it is another task's output."""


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
