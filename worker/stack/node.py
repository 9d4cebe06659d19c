"""The execute node of `run` and `up`: this machine's programs, and the user's Python and files.

The programs are this machine's, not the pool's, because the user's Python and packages are built on them.
Secrets and the service's own files stay hidden, even within a folder that jobs are shown.
"""

import getpass
import json
import os
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from worker.contracts.registry import SETTINGS
from worker.errors import Refuse
from worker.settings import Settings
from worker.settings.loading import CONFIG_VARIABLE, running_stack
from worker.stack.children import write_private
from worker.stack.job_view import Mount, View, view_of
from worker.stack.paths import SYSTEM, Written, is_jobs_own, is_too_wide, is_within
from worker.stack.user_python import UserPython, user_python

_VARIABLES = (
    CONFIG_VARIABLE,
    "CONDOR_CONFIG",
    "X509_USER_PROXY",
    "X509_USER_CERT",
    "X509_USER_KEY",
    "BEARER_TOKEN_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
)
_USUAL = ("~/.globus", "~/.condor", "~/.aws", "~/.ssh", "~/.gnupg", "/etc/condor", "/etc/grid-security")


def hidden_paths(settings: Settings) -> set[Path]:
    """Return real paths. Some may not exist yet."""
    usual = (*_USUAL, Settings().home, f"/tmp/x509up_u{os.getuid()}", f"/tmp/bt_u{os.getuid()}")
    names = [
        settings.home,
        settings.condor_config,
        settings.tls.certificate,
        settings.tls.key,
        *(name for table in SETTINGS.entries() for name in settings.of(SETTINGS.load(table)).private_files()),
        *_redis_files(settings.redis_url or ""),
        (settings.artifacts_url or "").removeprefix("file://"),
        *map(os.environ.get, _VARIABLES),
        *(name for name in usual if os.path.exists(os.path.expanduser(name))),
    ]
    return {Path(os.path.realpath(os.path.expanduser(name))) for name in names if name and "://" not in name}


def _redis_files(url: str) -> list[str]:
    parts = urlsplit(url)
    socket = [unquote(parts.path)] if parts.scheme == "unix" else []
    return socket + parse_qs(parts.query).get("ssl_keyfile", [])


ROOT = "/node"
"""The folder in the pool's sandbox that becomes a job's root folder."""
SEEN_FILE = "seen.json"

_HELPERS = "/.taskworker"
_SYSTEM_PYTHON = Path("/usr/bin/python3")


@dataclass(frozen=True)
class ShownPaths:
    """The paths that the user's own command lets jobs read. A task sent to a worker cannot add any."""

    folders: tuple[Path, ...] = ()
    """From --show."""
    named: tuple[Path, ...] = ()
    """The paths that the task of `run` names."""


@dataclass(frozen=True)
class Node:
    view: View
    python: UserPython
    written: tuple[Path, ...] = ()
    """The folders to which jobs can write."""

    def lay_out(self, folder: Path) -> None:
        """Write the programs that come first on a job's PATH.

        The first python3 removes itself from PATH and starts the system's Python, which has its bytecode and
        none of the user's hooks. So the wrapper runs on that, and the user's script on the user's Python.
        """
        shutil.rmtree(folder, ignore_errors=True)
        for name in ("wrapper", "bin"):
            (folder / name).mkdir(parents=True)
        for name in ("python", "python3"):
            (folder / "bin" / name).symlink_to(self.python.program)
        quick = shlex.quote(str(_SYSTEM_PYTHON if _SYSTEM_PYTHON.exists() else self.python.program))
        (folder / "wrapper/python3").write_text(f'#!/bin/sh\nPATH=${{PATH#*:}}\nexec {quick} -s "$@"\n')
        (folder / "wrapper/python3").chmod(0o755)

    def pool_arguments(self, folder: Path) -> list[str]:
        """Return bubblewrap's options for the pool. `folder` is the one that was laid out."""
        options = [*self.view.arguments(ROOT), "--ro-bind", str(folder), ROOT + _HELPERS]
        for real in map(os.path.realpath, self.written):
            options += ["--bind", real, ROOT + real]
        for name in ("dev", "proc", "tmp", "var/tmp", "pool", "srv"):
            options += [] if Path("/", name) in self.view.mounts else ["--dir", f"{ROOT}/{name}"]
        return options

    def job_arguments(self) -> list[str]:
        """Return bubblewrap's options for a job, which gets a /tmp of its own around what is shown there."""
        options = ["--ro-bind", ROOT, "/", "--ro-bind", "/proc", "/proc", "--tmpfs", "/tmp"]
        for top in {Path(*path.parts[:3]) for path in self.view.mounts if path.is_relative_to("/tmp")}:
            symlink = self.view.mounts.get(top, Mount()).symlink
            options += (
                ["--symlink", symlink, str(top)] if symlink else ["--ro-bind-try", f"{ROOT}{top}", str(top)]
            )
        for real in map(os.path.realpath, self.written):
            options += ["--bind-try", ROOT + real, real]
        # A symlink from elsewhere would run the environment's Python without its packages.
        ours = [] if self.python.is_environment else [f"{_HELPERS}/bin"]
        path = [f"{_HELPERS}/wrapper", *ours, str(self.python.program.parent), "/usr/local/bin:/usr/bin:/bin"]
        for name, value in (self.python.variables | {"PATH": ":".join(path)}).items():
            options += ["--setenv", name, value]
        return options


@dataclass(frozen=True)
class Seen:
    """What jobs on a running stack can see, as other commands read it from SEEN_FILE."""

    view: View
    python: Path
    written: list[Path]


def node_for(shown: ShownPaths, settings: Settings) -> Node:
    hidden = hidden_paths(settings)
    _check(shown.folders, hidden)
    python = user_python()
    needed = [path for path in python.paths if not is_too_wide(Path(os.path.realpath(path)))]
    written = _written(shown, settings, hidden)
    view = view_of([*SYSTEM, *needed, *shown.folders, *written], shown.named, hidden)
    if not view.sees(python.program):
        raise Refuse(
            f"Jobs are to use {python.program}, but it lies among the service's own files, which they may "
            "not see. Set TASKWORKER_HOME to a folder of its own."
        )
    return Node(view, python, written)


def _written(shown: ShownPaths, settings: Settings, hidden: set[Path]) -> tuple[Path, ...]:
    """Make the folders for outputs, since only what exists can be mounted."""
    of_tasks = [path for path in shown.named if isinstance(path, Written)]
    folders = []
    for folder in map(Path, dict.fromkeys((*settings.stageout.folders_of(getpass.getuser()), *of_tasks))):
        real = Path(os.path.realpath(folder))
        if is_too_wide(real) or is_within(real, hidden) or any(path.is_relative_to(real) for path in hidden):
            raise Refuse(
                f"Jobs on the local pool may not write to {folder}, since it is too wide, or holds the "
                "service's own files or credentials. Choose a folder for outputs alone."
            )
        with suppress(OSError):  # reported when a task claims it
            folder.mkdir(parents=True, exist_ok=True)
            folders.append(folder)
    return tuple(folders)


def _check(folders: Iterable[Path], hidden: set[Path]) -> None:
    for folder in folders:
        real = Path(os.path.realpath(folder))
        if is_jobs_own(real):
            raise Refuse(f"--show {folder}: jobs have their own. Name the folder that holds your files.")
        if is_within(real, hidden):
            raise Refuse(f"--show {folder}: jobs may not see the service's own files, or credentials.")


def publish(node: Node, shown: ShownPaths, home: Path) -> None:
    mounts = [(str(path), *astuple(mount)) for path, mount in node.view.mounts.items()]
    told = {"mounts": mounts, "python": str(node.python.program), "shown": list(map(str, shown.folders))}
    write_private(home / SEEN_FILE, json.dumps(told | {"written": list(map(str, node.written))}))


def last_shown(settings: Settings) -> list[Path]:
    """Return the folders that the last stack in this home had from --show, if they may still be shown."""
    try:
        folders = map(Path, json.loads((settings.home_path / SEEN_FILE).read_bytes())["shown"])
    except (FileNotFoundError, ValueError, KeyError):
        return []
    hidden = hidden_paths(settings)
    return [path for path in folders if path.exists() and not is_within(path.resolve(), hidden)]


def view_of_running_stack(settings: Settings) -> Seen | None:
    """Return None unless the settings' pool is that of a running stack."""
    provided = running_stack(settings.home_path) or {}
    if not settings.collector or provided.get("collector") != settings.collector:
        return None
    try:
        told = json.loads((settings.home_path / SEEN_FILE).read_bytes())
    except FileNotFoundError:
        return None
    mounts = {Path(path): Mount(*fields) for path, *fields in told["mounts"]}
    return Seen(View(mounts), Path(told["python"]), list(map(Path, told.get("written", ()))))
