"""Runs programs, and leaves none of their processes behind."""

import contextlib
import os
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator, Mapping, Optional, Sequence, Tuple

from .background import await_writers
from .failure import CANNOT_EXECUTE, NO_EXECUTABLE, Failure
from .job import Job
from .log import Log
from .text import shell_line

GRACE_S = 5
BLOCK = 1 << 16


def run(
    job: Job,
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    streams: Optional[Tuple[IO[bytes], IO[bytes]]] = None,
    outputs: Optional[Callable[[], Iterable[Path]]] = None,
) -> int:
    """Return the exit code as a shell would. Output goes to the log, unless `streams` take it.

    `outputs` gives the files that must not be cut short when background processes are killed.
    """
    job.log.note(f"Running {shell_line(command)}")
    stdout, stderr = streams or (subprocess.PIPE, subprocess.STDOUT)
    try:
        process = subprocess.Popen(
            command,
            cwd=job.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        code = NO_EXECUTABLE if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
        raise Failure(code, f"{command[0]} cannot be run on this node: {error.strerror}.") from None
    reader = threading.Thread(target=_drain, args=(process.stdout, job.log), daemon=True)
    try:
        reader.start()
        status = process.wait()
        if outputs and not status:
            await_writers(process.pid, outputs)
    finally:
        _end_group(process)
        # A child that left the group may hold the pipe open for ever.
        with contextlib.suppress(RuntimeError):  # a signal came while the thread was starting
            reader.join(GRACE_S)
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def measured(job: Job) -> Iterator[None]:
    """Put the time and memory that the block's programs use into the report."""
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    try:
        yield
    finally:
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        job.report.update(
            wall_s=round(time.monotonic() - started, 3),
            cpu_user_s=round(after.ru_utime - before.ru_utime, 3),
            cpu_system_s=round(after.ru_stime - before.ru_stime, 3),
            memory_mb=round(after.ru_maxrss / 1024, 1),
        )


def failed(job: Job, program: str, status: int, code: Optional[int] = None) -> Failure:
    """Return the failure of the program that ran last, quoting what it wrote last."""
    signals = {128 + member.value: f" ({member.name})" for member in signal.Signals}
    quote = job.log.quote() or " It wrote nothing."
    return Failure(code or status, f"{program} ended with code {status}{signals.get(status, '')}.{quote}")


def _drain(pipe: Optional[IO[bytes]], log: Log) -> None:
    if pipe is None:
        return
    with pipe:
        for data in iter(lambda: os.read(pipe.fileno(), BLOCK), b""):
            log.write(data)


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
