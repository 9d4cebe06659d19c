"""Tells what the user's program has written from what was in its folder before it ran."""

import contextlib
import os
import time
from pathlib import Path
from typing import Iterable, List, Tuple

from .job import Job

TICK_NS = 2 * 10**9
"""The coarsest resolution of file times in any file system."""


def note_earlier(job: Job, paths: Iterable[Path]) -> None:
    """Note the state of these files, just before the program starts. A folder stands for all its files."""
    for top in paths:
        if top.is_dir():
            job.earlier[_real_path(top)] = ()
        for path in files_in(top):
            found, past = path.stat(), int(time.time() * 1e9) - TICK_NS
            # Backdate a recent file. Otherwise its mtime might not change if the program rewrote it at once.
            if found.st_mtime_ns > past and job.folder.resolve() in path.resolve().parents:
                with contextlib.suppress(OSError):
                    os.utime(str(path), ns=(found.st_atime_ns, past))
            job.earlier[_real_path(path)] = _stamp(path)


def files_in(top: Path) -> List[Path]:
    return [path for path in (top.rglob("*") if top.is_dir() else [top]) if path.is_file()]


def was_there(job: Job, path: Path) -> bool:
    return _real_path(path) in job.earlier


def is_new(job: Job, path: Path) -> bool:
    """Whether this is a file that the program has made or changed."""
    return path.is_file() and job.earlier.get(_real_path(path)) != _stamp(path)


def _real_path(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _stamp(path: Path) -> Tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_mtime_ns, found.st_size
