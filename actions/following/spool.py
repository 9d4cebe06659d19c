"""Fetches files from a round's spool folder."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from worker.api import Record, Round, Services
from worker.condor.dags import dag_of

BATCH = 200


@dataclass(frozen=True)
class Spool:
    services: Services
    record: Record
    round: Round
    deadline_s: float | None = None
    """The time limit for each batch of files. By default it is that of any other call to the schedd."""

    def files(self, names: Sequence[str]) -> Iterator[Path]:
        """Yield the files that exist. Read each before asking for the next, which may delete it."""
        assert self.round.schedd
        dag = dag_of(self.record, self.round)
        deadline_s = self.deadline_s or self.services.settings.schedds.call_deadline_s
        for start in range(0, len(names), BATCH):
            batch = names[start : start + BATCH]
            with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
                self.services.condor.fetch(self.round.schedd, dag, batch, Path(folder), deadline_s)
                paths = (Path(folder, Path(name).name) for name in batch)
                yield from (path for path in paths if path.is_file() and not path.is_symlink())

    def read(self, name: str) -> bytes:
        """A missing file counts as empty."""
        return b"".join(path.read_bytes() for path in self.files([name]))
