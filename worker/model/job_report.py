"""The large part of what a job reports. It is kept as an artifact, never in Redis."""

from enum import StrEnum

from worker.model.base import Frozen, LumiRanges


class InputFile(Frozen, frozen=True, kw_only=True):
    """A primary input file, and what the job read of it."""

    lfn: str
    """Or the name under which the job opened it, if it has no LFN."""
    events: int = 0
    lumis: LumiRanges = {}
    """Both are left out where only the job's totals are known, as for a script that runs no cmsRun."""


class FileKind(StrEnum):
    """The kind of an output: which of the task's lists names it, or LOG for the job's packed log."""

    EDM = "edm"
    TFILE = "tfile"
    OTHER = "other"
    LOG = "log"


class OutputFile(Frozen, frozen=True, kw_only=True):
    """A file that the job wrote to a storage site."""

    kind: FileKind
    lfn: str
    """The final one, in the task's folder at the destination."""
    size: int
    """In bytes."""
    adler32: str
    """Eight hexadecimal digits."""
    cksum: int = 0
    """As POSIX cksum prints it."""
    site: str
    """Where the job wrote it."""
    temporary_lfn: str | None = None
    """Its name there, if that is not the final one."""
    pfn: str | None = None
    """The URL of a temporary file."""
    events: int = 0
    lumis: LumiRanges = {}
    lumi_events: tuple[int, ...] = ()
    """The events in each of `lumis`, in order of run and lumi; empty if the job does not say."""
    pset_hash: str | None = None
    """Of the configuration that made an EDM file: 32 hexadecimal digits."""
    module_label: str | None = None
    """Of the output module that wrote it."""


class ReturnedFile(Frozen, frozen=True, kw_only=True):
    """An output that the job sent back through the schedd."""

    name: str
    """With the job's id in it, as `getoutput` writes it."""
    size: int
    """In bytes."""
    adler32: str
    """Eight hexadecimal digits."""
    events: int | None = None
    lumis: LumiRanges | None = None
    """Both are None unless cmsRun says what the file holds."""


class JobReport(Frozen, frozen=True, kw_only=True):
    """What an attempt says of its work. The job wrote it, so trust none of it."""

    lumis: LumiRanges | None = None
    """The lumis that it finished; None if it does not say."""
    inputs: tuple[InputFile, ...] = ()
    outputs: tuple[OutputFile, ...] = ()
    """Those at a storage site."""
    returned: tuple[ReturnedFile, ...] | None = None
    """Those that came back through the schedd. None in reports from before release 0.2.0."""
    skipped: tuple[str, ...] = ()
    """The input files that the job was given and did not read, named as in its JobSpec."""

    @property
    def all_at_storage(self) -> bool:
        """Whether the job has outputs, and its result holds none of them."""
        return bool(self.outputs) and not self.returned
