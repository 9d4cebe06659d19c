"""Where a job runs, and where the wrapper keeps its own files so that no name of the user's can clash."""

import os

from .light import FrozenSet, NamedTuple
from .paths import Path

RESERVED = ".crab_"
"""The names of the wrapper's folder and of the proxy begin with this."""
OWN_FOLDER = ".crab_wrapper"
_EMPTY_ZIP = b"PK\5\6" + bytes(18)


class JobFolders(NamedTuple):
    start: Path
    """The folder that the wrapper was started in."""
    folder: Path
    """Where the user's program runs."""
    scratch: Path
    report: Path
    result: Path

    @property
    def in_pool(self) -> bool:
        return self.folder == self.start

    def take(self, name: str) -> Path:
        """Return one of the wrapper's input files, having moved it out of the user's way."""
        path = self.start / name
        if path.parent != self.folder or not path.exists():
            return path
        path.rename(self.scratch / path.name)
        return self.scratch / path.name

    def names(self) -> FrozenSet[str]:
        return frozenset(os.listdir(self.folder))


def prepare(job_id: str, retry: int, *, in_pool: bool) -> JobFolders:
    """Make the folders, and write an empty report and result.

    That comes before all else, because HTCondor holds a job that lacks one of its output files.
    """
    start = Path(os.getcwd())
    if in_pool:
        folder = start
        scratch = sent = start / OWN_FOLDER
        scratch.mkdir(exist_ok=True)
    else:
        import tempfile

        scratch = Path(tempfile.mkdtemp(prefix="work.", dir=start))
        folder, sent = scratch / "job", start
        folder.mkdir()
    report, result = sent / f"report.{job_id}.{retry}.json", sent / f"result.{job_id}.{retry}.zip"
    report.write_bytes(b"")
    result.write_bytes(_EMPTY_ZIP)
    return JobFolders(start, folder, scratch, report, result)
