"""The artifact store: a folder per task, in which every file is named by the hash of its content."""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from worker import clock
from worker.contracts.storage import ArtifactStore, Capacity

ABANDONED_S = 600
"""A partial file that has not grown for this long is deleted. If its writer lives, the write fails."""
_PARTIAL = ".partial-"


class FolderStore(ArtifactStore):
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        with self.together() as store:
            store.write(task, ref, content)

    @contextmanager
    def together(self) -> Iterator[ArtifactStore]:
        store = _Unsynced(self)
        try:
            yield store
            store.sync()
        except BaseException:
            for partial in store.places:
                Path(partial).unlink(missing_ok=True)
            raise

    def _check_room(self, content: IO[bytes]) -> None:
        """Refuse a file that cannot fit at once, so that it does not fill the disk for other writers."""
        if content.seekable() and (capacity := self.capacity()):
            start = content.tell()
            size = content.seek(0, os.SEEK_END) - start
            content.seek(start)
            if size > capacity.free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open(self, task: str, ref: str) -> IO[bytes]:
        return (self.root / task / ref).open("rb")

    def tasks(self) -> list[str]:
        return [path.name for path in self.root.glob("*") if path.is_dir()]

    def last_write(self, task: str) -> float:
        return (self.root / task).stat().st_mtime

    def delete(self, task: str) -> None:
        shutil.rmtree(self.root / task, ignore_errors=True)  # another worker may be deleting it too
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / task)

    def size(self, task: str) -> int:
        return sum(status.st_size for _, status in _statuses((self.root / task).glob("*")))

    def capacity(self) -> Capacity | None:
        usage = shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists()))
        return Capacity(usage.free, usage.total) if usage.total else None

    def remove_partial_files(self, *, everywhere: bool = False) -> None:
        # Earlier releases kept them in the tasks' folders.
        patterns = (f"{_PARTIAL}*", "*:*/.*") if everywhere else (f"{_PARTIAL}*",)
        cutoff = min(clock.now(), time.time()) - ABANDONED_S  # either may be the file system's clock
        for path, status in _statuses(path for pattern in patterns for path in self.root.glob(pattern)):
            if stat.S_ISREG(status.st_mode) and status.st_mtime < cutoff:
                path.unlink(missing_ok=True)


class _Unsynced(FolderStore):
    """Its files get their names only when all are on the disk."""

    def __init__(self, store: FolderStore) -> None:
        super().__init__(store.root)
        self.on_full = store.on_full
        self.places: dict[str, str] = {}
        """For each partial file, its final path."""
        self._modes: dict[str, int] = {}

    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        if not self._modes:
            self.root.mkdir(parents=True, exist_ok=True)
        self._check_room(content)
        # At the top, so that what a crash leaves is found without a search through every task's folder.
        descriptor, partial = tempfile.mkstemp(dir=self.root, prefix=_PARTIAL)
        self.places[partial] = f"{self.root}/{task}/{ref}"
        with open(descriptor, "wb") as copy:
            shutil.copyfileobj(content, copy)
            copy.flush()
            if task not in self._modes:
                (self.root / task).mkdir(exist_ok=True)
                self._modes[task] = (self.root / task).stat().st_mode & 0o666
            os.fchmod(descriptor, self._modes[task])
            # This starts the write to the disk, so that the first fsync covers most of the others.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        for partial in self.places:
            with open(partial, "rb", buffering=0) as file:
                os.fsync(file.fileno())
        for partial, place in self.places.items():
            os.replace(partial, place)
        # Otherwise, after a power cut, a record could refer to a file that is gone.
        for changed in (*(self.root / task for task in self._modes), *[self.root] * bool(self._modes)):
            _sync_folder(changed)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def _statuses(paths: Iterable[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    for path in paths:
        with suppress(FileNotFoundError):  # another worker was quicker
            yield path, path.lstat()


def open_store(url: str) -> ArtifactStore:
    path = url.removeprefix("file://")
    if "://" not in path:
        return FolderStore(Path(path).expanduser().absolute())
    from worker.store.remote_artifacts import RemoteStore  # fsspec is slow to import

    return RemoteStore(url)
