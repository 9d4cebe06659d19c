"""Runs programs, waits for background processes that are still writing an output, and kills the rest."""

import errno
import os
import resource
import stat
import time

from .failure import CANNOT_EXECUTE, NO_EXECUTABLE, NO_OUTPUT, Failure, signal_name
from .job import Job
from .light import (
    IO,
    Callable,
    Iterable,
    Iterator,
    List,
    Mapping,
    Optional,
    Sequence,
    Set,
    Tuple,
    contextlib,
    signal,
    threading,
)
from .log import Log, shell_line
from .paths import Path

GRACE_S = 5
END_POLL_S = 0.02
BLOCK = 1 << 16
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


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
    readable, writable = os.pipe()
    stdout, stderr = [stream.fileno() for stream in streams] if streams else (writable, writable)
    try:
        pid = _start(command, job.folder, environment, stdout, stderr)
    except OSError as error:
        os.close(readable)
        code = NO_EXECUTABLE if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
        raise Failure(code, f"{command[0]} cannot be run on this node: {error.strerror}.") from None
    finally:
        os.close(writable)
    reader = threading.Thread(target=_drain, args=(readable, job.log), daemon=True)
    try:
        reader.start()
        ended = 0
        while ended != pid:  # in a pack, the wrapper also gets the processes whose parents have ended
            ended, status, usage = os.wait4(-1, 0)
        job.peaks_kb.append(usage.ru_maxrss)
        if outputs and not status:
            await_writers(pid, outputs)
    finally:
        _end_group(pid)
        # A child that left the group may hold the pipe open for ever.
        reader.join(GRACE_S)
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)


def _start(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], stdout: int, stderr: int
) -> int:
    """Start a program in a session of its own, and return its pid. subprocess takes long to import."""
    # A fork takes four times as long. But posix_spawn needs Python 3.8 and glibc 2.26, and a full path.
    if command[0].startswith("/"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            return _spawn(command, folder, environment, stdout, stderr)
    readable, writable = os.pipe()  # a successful exec closes both
    pid = os.fork()
    if not pid:
        try:
            os.setsid()
            os.chdir(folder)
            for number, file in enumerate((os.open(os.devnull, os.O_RDWR), stdout, stderr)):
                os.dup2(file, number)
            for ignored_by_python in _IGNORED_BY_PYTHON:
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvpe(command[0], list(command), environment)
        except Exception as error:
            os.write(writable, b"%d" % getattr(error, "errno", errno.EINVAL))
        finally:
            os._exit(127)
    os.close(writable)
    with open(readable, "rb") as pipe:
        error_number = int(pipe.read() or 0)
    if error_number:
        os.waitpid(pid, 0)
        raise OSError(error_number, os.strerror(error_number))
    return pid


def _spawn(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], stdout: int, stderr: int
) -> int:
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
        (os.POSIX_SPAWN_DUP2, stdout, 1),
        (os.POSIX_SPAWN_DUP2, stderr, 2),
    ]
    here = os.open(".", os.O_PATH)
    try:
        os.chdir(folder)
        return os.posix_spawn(
            command[0],
            list(command),
            environment,
            file_actions=streams,
            setsid=True,
            setsigdef=_IGNORED_BY_PYTHON,
        )
    finally:
        os.chdir(here)
        os.close(here)


@contextlib.contextmanager
def measured(job: Job) -> Iterator[None]:
    """Put the time and memory that the block's programs use into the report."""
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    job.peaks_kb.clear()
    try:
        yield
    finally:
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        job.report.update(
            wall_s=round(time.monotonic() - started, 3),
            cpu_user_s=round(after.ru_utime - before.ru_utime, 3),
            cpu_system_s=round(after.ru_stime - before.ru_stime, 3),
            memory_mb=round(max(job.peaks_kb, default=after.ru_maxrss) / 1024, 1),
        )


def failed(job: Job, program: str, status: int, code: Optional[int] = None) -> Failure:
    """Return the failure of the program that ran last, quoting what it wrote last."""
    name = signal_name(status - 128)
    cause = f" ({name})" if name else ""
    quote = job.log.quote() or " It wrote nothing."
    return Failure(code or status, f"{program} ended with code {status}{cause}.{quote}")


def _drain(pipe: int, log: Log) -> None:
    for data in iter(lambda: os.read(pipe, BLOCK), b""):
        log.write(data)
    os.close(pipe)


def _has_ended(pid: int, options: int = os.WNOHANG) -> bool:
    try:
        return bool(os.waitpid(pid, options)[0])
    except ChildProcessError:
        return True


def _end_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if not _has_ended(pid):
            os.killpg(pid, signal.SIGTERM)
            give_up = time.monotonic() + GRACE_S
            while not _has_ended(pid) and time.monotonic() < give_up:
                time.sleep(END_POLL_S)
        os.killpg(pid, signal.SIGKILL)
    _has_ended(pid, options=0)


WRITERS_WAIT_S = 5
WRITERS_POLL_S = 0.1
_START = 19


def await_writers(group: int, outputs: Callable[[], Iterable[Path]]) -> None:
    """Wait until no process has an output open for writing, or raise Failure.

    The group is left stopped, so that it writes nothing between this check and being killed.
    """
    give_up = time.monotonic() + WRITERS_WAIT_S
    while True:
        _signal_group(group, signal.SIGSTOP)
        open_files = _open_for_writing()
        unfinished = (
            [path for path in outputs() if os.path.realpath(path) in open_files] if open_files else []
        )
        if not unfinished:
            return
        if time.monotonic() > give_up:
            raise Failure(
                NO_OUTPUT,
                f"A background process was still writing the output {unfinished[0].name}, "
                f"{WRITERS_WAIT_S} s after the program had ended. Let the program wait for that process, "
                "or end it.",
            )
        _signal_group(group, signal.SIGCONT)
        time.sleep(WRITERS_POLL_S)


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _open_for_writing() -> Set[str]:
    """Look at each process that is younger than the wrapper, since `timeout` and `setsid` leave the group."""
    files, own = set(), str(os.getpid())
    since = int(status_of(own)[_START])
    for pid in os.listdir("/proc"):
        with contextlib.suppress(OSError):
            if pid.isdecimal() and pid != own and int(status_of(pid)[_START]) >= since:
                links = Path(f"/proc/{pid}/fd").iterdir()
                files |= {os.readlink(link) for link in links if os.lstat(link).st_mode & stat.S_IWUSR}
    return files


def status_of(pid: str) -> Sequence[bytes]:
    """Return the fields of /proc/<pid>/stat that follow the program's name; zeros if it has ended."""
    fields: List[bytes] = []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        fields = file.read().rpartition(b")")[2].split()
    return fields or [b"0"] * 22
