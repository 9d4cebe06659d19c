"""The paths that an execute node has of its own, and those that are too wide to search or to show."""

import os
from collections.abc import Collection
from pathlib import Path, PosixPath

_ETC = ("alternatives", "ld.so.cache", "ssl/certs", "pki/tls/certs", "pki/ca-trust", "resolv.conf")
_ETC_EXTRAS = ("os-release", "localtime", "fonts", "matplotlibrc")
SYSTEM = frozenset(
    [Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib64", "cvmfs")]
    + [Path("/etc", name) for name in _ETC + _ETC_EXTRAS]
)
_JOBS_OWN_TREES = frozenset(map(Path, ("/dev", "/proc", "/sys", "/pool", "/.taskworker")))
_JOBS_OWN_FOLDERS = frozenset(map(Path, ("/", "/tmp", "/etc", "/var", "/var/tmp", "/run")))


def is_within(path: Path, folders: Collection[Path]) -> bool:
    return path in folders or any(parent in folders for parent in path.parents)


def outermost(paths: set[Path]) -> set[Path]:
    return {path for path in paths if not is_within(path.parent, paths)}


def is_jobs_own(path: Path) -> bool:
    """Whether jobs have something of their own in this place."""
    return path in _JOBS_OWN_FOLDERS or is_within(path, _JOBS_OWN_TREES)


def is_too_wide(path: Path) -> bool:
    """Whether a folder is too much to show unasked: the user's home or above, or one of the job's own."""
    return is_jobs_own(path) or Path(os.path.realpath(Path.home())).is_relative_to(path)


class Written(PosixPath):
    """Among the paths that a task names: the folder for its outputs."""
