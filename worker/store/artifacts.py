"""The artifact store: a folder per task, in which every file is named by the hash of its content."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from worker.contracts.artifacts import Artifacts as Artifacts  # its released home
from worker.contracts.artifacts import ArtifactStore


class FolderStore(ArtifactStore):
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        folder = self.root / task
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".", delete=False) as partial:
            shutil.copyfileobj(content, partial)
            partial.flush()
            os.fchmod(partial.fileno(), folder.stat().st_mode & 0o666)
            os.fsync(partial.fileno())
        os.replace(partial.name, folder / ref)

    def open(self, task: str, ref: str) -> IO[bytes]:
        return (self.root / task / ref).open("rb")

    def tasks(self) -> list[str]:
        return [path.name for path in self.root.glob("*") if path.is_dir()]

    def last_write(self, task: str) -> float:
        return (self.root / task).stat().st_mtime

    def delete(self, task: str) -> None:
        shutil.rmtree(self.root / task, ignore_errors=True)


def open_store(url: str) -> ArtifactStore:
    path = url.removeprefix("file://")
    if "://" not in path:
        return FolderStore(Path(path).expanduser().absolute())
    from worker.store.remote_artifacts import RemoteStore  # fsspec is slow to import

    return RemoteStore(url)
