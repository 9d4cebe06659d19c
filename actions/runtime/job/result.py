"""Writes the two files that go back to the schedd."""

import os
import time

from .archives import write_zip
from .failure import BAD_REPORT, Failure
from .light import IO, Any, Callable, Iterator, Mapping, contextlib, re, shutil
from .log import Log, readable, to_json
from .paths import Path

LOG = "logs/job_out.txt"
SAVE_INTERVAL_S = 1
SAVED_BYTES_PER_S = 100_000
"""A long log is saved less often."""
MAX_REPORT_MB = 16
"""The worker does not read a larger report."""
_RESERVED_BYTES = 1 << 16
"""Left free for the message and the times, which are added after the size is checked."""


def printable(text: str) -> str:
    """Messages and names end up on terminals, so colours and other control codes go."""
    codes, text = r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", readable(text)
    return text if text.isprintable() else re.sub(codes, "", text)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a regular file all at once, whatever the user's program has put in its place."""
    path.parent.mkdir(exist_ok=True)
    partial = path.parent / f".{path.name}.{os.getpid()}"
    try:
        with partial.open("wb") as file:
            yield file
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        partial.rename(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()


def check_size(report: Mapping[str, Any]) -> None:
    """Fail a job whose report is too large, before any output leaves the node.

    The report is never shortened, because the job's work would then be miscounted.
    """
    size = len(to_json(report)) + _RESERVED_BYTES
    if size > MAX_REPORT_MB << 20:
        raise Failure(
            BAD_REPORT,
            f"The job's report of its files and lumis takes {size / (1 << 20):.1f} MB, and may take "
            f"{MAX_REPORT_MB} MB. Use smaller jobs.",
        )


def report_text(report: Mapping[str, Any]) -> bytes:
    """Return the report as JSON. A failed job's report lists no work, because none of it counts."""
    work = ("inputs", "skipped", "lumis", "outputs") if report["exit_code"] else ()
    return to_json({key: value for key, value in report.items() if key not in work})


def heading(job_id: str) -> bytes:
    """Return what stands before a job's result in a pack's. `getlog` finds a running job's log by it."""
    return f"\n== The result of job {job_id}\n".encode()


def write_result(path: Path, log: bytes, files: Mapping[str, Path]) -> None:
    members = [(printable(name), content_of(source)) for name, source in sorted(files.items())]
    with replacing(path) as file:
        write_zip(file, [(LOG, [log]), *members])


def content_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


class LogSaver:
    """Saves the log into the result now and then, in case the job gets SIGKILL, as for its memory use."""

    def __init__(self, log: Log, result: Path, then: Callable[[], None] = lambda: None) -> None:
        self._log, self._result, self._then = log, result, then
        self._saved, self._due = 0, time.monotonic() + SAVE_INTERVAL_S

    def save_if_due(self) -> None:
        if self._log.written != self._saved and time.monotonic() >= self._due:
            self._saved, content = self._log.written, self._log.so_far()
            self._due = time.monotonic() + SAVE_INTERVAL_S + len(content) / SAVED_BYTES_PER_S
            with contextlib.suppress(OSError):
                write_result(self._result, content, {})
                self._then()
