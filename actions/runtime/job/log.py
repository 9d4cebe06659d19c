"""A log of bounded size."""

from __future__ import annotations

import threading
from pathlib import Path

QUOTED_LINES = 10
QUOTED_BYTES = 1500


class Log:
    """Keeps the start and the end of what is written. The start is on disk at once, for condor_ssh_to_job."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.path = path
        self._file = path.open("wb", buffering=0)
        self._room = limit_bytes // 4
        self._tail_limit = limit_bytes - self._room
        self._tail = bytearray()
        self._left_out = 0
        self._recent = b""
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        with self._lock:
            self._recent = (self._recent + data[-QUOTED_BYTES:])[-QUOTED_BYTES:]
            head = data[: self._room]
            if head and not self._file.closed:
                self._room -= len(head)
                self._file.write(head)
            self._tail += data[len(head) :]
            excess = max(len(self._tail) - self._tail_limit, 0)
            self._left_out += excess
            del self._tail[:excess]

    def note(self, text: str) -> None:
        """Add a line of the wrapper's own. `quote` shows only what comes after it."""
        start = "\n" if self._recent and not self._recent.endswith(b"\n") else ""
        self.write(f"{start}== {text}\n".encode(errors="backslashreplace"))
        self._recent = b""

    def quote(self) -> str:
        """Return the end of a message. Its first line stays whole, since summaries show only that."""
        lines = [line for line in self._recent.decode(errors="replace").splitlines() if line.strip()]
        return "\n".join(["", "Its last lines:", *lines[-QUOTED_LINES:]]) if lines else ""

    def so_far(self) -> bytes:
        with self._lock:
            return self.path.read_bytes() + self._end()

    def close(self) -> None:
        with self._lock, self._file:
            self._file.write(self._end())

    def _end(self) -> bytes:
        gap = f"\n== {self._left_out} bytes of output are left out here\n" if self._left_out else ""
        return gap.encode() + self._tail
