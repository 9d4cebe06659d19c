"""On an existing pool: checks that this node sees the user's files and Python, and enters that Python.

Many programs go on without a file that they cannot open. Such a job would be counted as done.
"""

import os
import sys

from .failure import NOT_SHARED, Failure
from .job import Job
from .light import Any, Iterator, List, Mapping, Set, re, socket

NAMES_PRINTED = 3
PYTHON_DEADLINE_S = 300
_VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"
_seen_to_run: Set[str] = set()
"""The jobs of a pack share one check."""


def enter(job: Job) -> None:
    shared = job.task["shared_disk"]
    python = shared["python"]
    needed = [*([python["program"], *python["imports"]] if python else []), *_own_paths(job, shared)]
    unseen = [path for path in needed if not os.access(path, os.R_OK)]
    if unseen:
        raise _failure(f"does not see {_some_of(unseen)}")
    if python:
        job.program_variables.update(python["variables"], PATH=_search_path(job, python))
        if python["program"] not in _seen_to_run and not _runs_the_wrapper(job, python):
            _check_runs(job, python)
            _seen_to_run.add(python["program"])


def _own_paths(job: Job, shared: Mapping[str, Any]) -> Iterator[str]:
    for name in [*job.spec["files"], *job.spec["parents"]]:
        path = re.sub("^(file:(//localhost)?)?/+", "/", name)
        if path.startswith(tuple(shared["input_roots"])):
            yield path
    command = job.spec["command"]
    words = command and " ".join(
        [command["executable"], command["arguments"], *command["environment"].values()]
    )
    yield from (path for path in shared["named"] if not command or path in words)


def _search_path(job: Job, python: Mapping[str, Any]) -> str:
    folders = [os.path.dirname(python["program"]), job.environment()["PATH"]]
    # A symlink from elsewhere would run an environment's Python without its packages.
    if not python["is_environment"]:
        folder = job.scratch / "bin"
        folder.mkdir()
        for name in ("python", "python3"):
            (folder / name).symlink_to(python["program"])
        folders.insert(0, str(folder))
    return ":".join(folders)


def _runs_the_wrapper(job: Job, python: Mapping[str, Any]) -> bool:
    """Whether it is this very Python, with no variable that could keep it from starting."""
    return (
        "{}.{}".format(*sys.version_info) == python["version"]
        and os.path.realpath(python["program"]) == os.path.realpath(sys.executable)
        and "PYTHONHOME" not in job.program_environment()
        and "LD_LIBRARY_PATH" not in python["variables"]
    )


def _check_runs(job: Job, python: Mapping[str, Any]) -> None:
    """A virtual environment often uses the system's Python, of which this node may have another version."""
    import subprocess

    program = python["program"]
    try:
        said = subprocess.run(  # noqa: UP022 (Python 3.6)
            [program, "-S", "-c", _VERSION],
            env=job.program_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=PYTHON_DEADLINE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _failure(f"cannot run {program} ({error})") from None
    if said.returncode:
        raise _failure(f"cannot run {program} ({said.stderr.decode(errors='replace').strip()[-300:]})")
    version = said.stdout.decode(errors="replace").strip()
    if version != python["version"]:
        raise _failure(f"has Python {version} as {program}, and the task came from {python['version']}")


def _some_of(names: List[str]) -> str:
    more = len(names) - NAMES_PRINTED
    return ", ".join(names[:NAMES_PRINTED]) + (f" and {more} more" if more > 0 else "")


def _failure(what: str) -> Failure:
    return Failure(
        NOT_SHARED,
        f"The node {socket.gethostname()} {what}, so the program was not started.\n"
        "Keep your Python environment and your files on a disk that the nodes share. If the jobs need "
        "neither, set Site.sharedDisk = False.",
    )
