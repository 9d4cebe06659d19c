"""Runs programs, waits for background processes that are still writing an output, and kills the rest."""

import contextlib
import os
import resource
import signal
import stat
import subprocess
import threading
import time
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator, Mapping, Optional, Sequence, Set, Tuple

from .failure import CANNOT_EXECUTE, NO_EXECUTABLE, NO_OUTPUT, Failure
from .job import Job
from .log import Log, shell_line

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
