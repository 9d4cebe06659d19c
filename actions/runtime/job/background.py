"""Finds outputs that a program's background processes are still writing when it has ended."""

import contextlib
import os
import signal
import stat
import time
from pathlib import Path
from typing import Callable, Iterable, Set

from .failure import NO_OUTPUT, Failure

WRITERS_WAIT_S = 5
WRITERS_POLL_S = 0.1


def await_writers(group: int, outputs: Callable[[], Iterable[Path]]) -> None:
    """Wait until no process of the group has an output open for writing, or raise Failure.

    The group is left stopped, so that it writes nothing between this check and being killed.
    """
    give_up = time.monotonic() + WRITERS_WAIT_S
    with contextlib.suppress(ProcessLookupError, PermissionError):
        while True:
            os.killpg(group, signal.SIGSTOP)
            open_files = _open_for_writing(group)
            unfinished = [path for path in outputs() if os.path.realpath(path) in open_files]
            if not unfinished:
                return
            if time.monotonic() > give_up:
                raise Failure(
                    NO_OUTPUT,
                    f"A background process was still writing the output {unfinished[0].name}, "
                    f"{WRITERS_WAIT_S} s after the program had ended. Let the program wait for that process, "
                    "or end it.",
                )
            os.killpg(group, signal.SIGCONT)
            time.sleep(WRITERS_POLL_S)


def _open_for_writing(group: int) -> Set[str]:
    files = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(process.name)) == group:
                links = (process / "fd").iterdir()
                files |= {os.readlink(link) for link in links if link.lstat().st_mode & stat.S_IWUSR}
    return files
