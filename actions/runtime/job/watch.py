"""Does for a job of a pack what HTCondor does for a slot: holds it to its limits, ends its processes."""

import _thread
import ctypes
import os
import time

from .failure import LIMIT_SIGNAL, MEMORY, WALL_TIME
from .light import Any, Dict, List, Mapping, contextlib, signal
from .paths import Path
from .process import END_POLL_S, GRACE_S, status_of

INTERVAL_S = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_PAGE_MB = os.sysconf("SC_PAGE_SIZE") / (1 << 20)
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Processes:
    """All that jobs have started. A process whose parent has ended becomes the wrapper's child."""

    def __init__(self) -> None:
        if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            raise OSError("This node does not let the wrapper keep track of a job's processes.")
        # A site's own script may have started some before it became the wrapper.
        self._sites = _children("self")

    def listed(self) -> List[str]:
        found = [pid for pid in _children("self") if pid not in self._sites]
        for pid in found:
            with contextlib.suppress(OSError):
                found += _children(pid)
        return found

    def kill(self) -> None:
        for pid in self.listed():
            with contextlib.suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)

    def end(self) -> bool:
        """Return whether none is left."""
        give_up = time.monotonic() + GRACE_S
        while self.listed():
            if time.monotonic() > give_up:
                return False
            self.kill()
            time.sleep(END_POLL_S)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        return True


def _children(pid: str) -> List[str]:
    found: List[str] = []
    for thread in os.listdir(f"/proc/{pid}/task"):
        try:
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                found += file.read().decode().split()
        except OSError:
            if thread == str(os.getpid()):  # any other may just have ended
                raise
    return found


def _resident_mb(pid: str) -> float:
    return int(status_of(pid)[21]) * _PAGE_MB


def _own_share_mb(pid: str) -> float:
    """Count a page that several processes share only once. That is slow, and Linux 3 cannot do it."""
    try:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_bytes().split(b"\nPss:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return _resident_mb(pid)


class Watch:
    """Stops a job that breaks a limit, as a signal from HTCondor would. Another thread calls `check`."""

    def __init__(self, processes: Processes, limits: Mapping[str, Any]) -> None:
        self._processes, self._limits = processes, limits
        self._started, self._main_thread = time.monotonic(), _thread.get_ident()
        self.peak_mb = 0.0
        self.breach: Dict[str, Any] = {}
        """What goes into the report, if the job has broken a limit."""

    def check(self) -> None:
        if self.breach:
            return
        pids, limits, wall_s = self._processes.listed(), self._limits, time.monotonic() - self._started
        used_mb = sum(map(_resident_mb, pids))
        if used_mb > limits["memory_mb"]:
            used_mb = sum(map(_own_share_mb, pids))
        self.peak_mb = max(self.peak_mb, used_mb)
        if used_mb > limits["memory_mb"]:
            code, why = MEMORY, f"memory: it used {used_mb:.0f} MB, and asked for {limits['memory_mb']} MB"
        elif limits["seconds"] and wall_s > limits["seconds"]:
            code, why = (
                WALL_TIME,
                f"wall time: it ran longer than the {limits['minutes']} min that it asked for",
            )
        else:
            return
        self.breach = {"exit_code": code, "message": f"Stopped for {why}.", "wall_s": round(wall_s, 3)}
        if pids:  # The times of a process that is killed are lost, with those of its children.
            stats = [status_of(pid) for pid in pids]
            for name, at in (("cpu_user_s", 11), ("cpu_system_s", 12)):
                self.breach[name] = sum(int(stat[at]) + int(stat[at + 2]) for stat in stats) / _TICKS_PER_S
        signal.pthread_kill(self._main_thread, LIMIT_SIGNAL)
        if code == MEMORY:  # at once, before it has filled the slot
            self._processes.kill()
