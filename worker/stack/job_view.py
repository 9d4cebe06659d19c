"""What jobs on the local pool see of this machine: a tree of read-only mounts, each under its own path."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from worker.errors import Refuse
from worker.stack.paths import is_jobs_own, is_too_wide, is_within, outermost

# Every mount slows the start of every job, and bubblewrap takes 9000 arguments.
FEW_MOUNTS = 100
MAX_MOUNTS = 2000
MAX_SYMLINKS = 40


@dataclass(frozen=True)
class Mount:
    """A file or folder (`inode`), a symlink, or with neither of these an empty folder."""

    inode: int | None = None
    """A mount keeps showing this inode, even after another file has replaced it under the same name."""
    symlink: str | None = None
    rebuilt: bool = False
    """Whether the folder holds a secret, and so is rebuilt from a mount for each of its other entries."""


@dataclass(frozen=True)
class View:
    mounts: dict[Path, Mount] = field(default_factory=dict)
    """Folders come before what is in them."""

    def sees(self, path: Path) -> bool:
        steps = route(path).items()
        return all(self._has(step) or (not opened and self._leads_through(step)) for step, opened in steps)

    def _has(self, path: Path) -> bool:
        nearest = next((place for place in (path, *path.parents) if place in self.mounts), None)
        if nearest is None or self.mounts[nearest].rebuilt:
            return nearest == path
        return self.mounts[nearest] == _mount_of(nearest)

    def _leads_through(self, folder: Path) -> bool:
        return any(place.is_relative_to(folder) for place in self.mounts)

    def arguments(self, root: str) -> list[str]:
        """Return the options with which bubblewrap builds the tree in `root`."""
        options: list[str] = []
        for path, mount in self.mounts.items():
            if mount.symlink is not None:
                options += ["--symlink", mount.symlink]
            else:
                options += ["--tmpfs"] if mount.inode is None else ["--ro-bind-try", str(path)]
            options.append(f"{root}{path}")
        return options


def route(path: Path) -> dict[Path, bool]:
    """Return what must exist for a job to open a path.

    Each symlink on the way and the final target map to True. A folder that ".." only leaves maps to False,
    since an empty one will do.
    """
    needed: dict[Path, bool] = {}
    here, ahead, symlinks = Path("/"), list(reversed(path.parts[1:])), 0
    while ahead and symlinks <= MAX_SYMLINKS:
        name = ahead.pop()
        if name == "..":
            needed.setdefault(here, False)
            here = here.parent
        elif name.startswith("/"):
            here = Path("/")
        elif os.path.islink(here / name):
            needed[here / name], symlinks = True, symlinks + 1
            ahead += reversed((here / name).readlink().parts)
        else:
            here /= name
    return needed | {here: True}


def view_of(whole: Iterable[Path], named: Iterable[Path], hidden: Collection[Path]) -> View:
    """Mount all of `whole`, the least that makes `named` readable, and nothing of `hidden`."""
    passed: set[Path] = set()

    def places(paths: Iterable[Path]) -> set[Path]:
        steps = [step for path in paths if os.path.exists(path) for step in route(path).items()]
        steps = [(at, opened) for at, opened in steps if not (is_jobs_own(at) or is_within(at, hidden))]
        passed.update(at for at, opened in steps if not opened)
        return {at for at, opened in steps if opened}

    asked = places(whole)
    needed = {at for at in places(named) if not is_within(at, asked) and not _shows_too_much(at)}
    shown = outermost(asked | _fewer(outermost(needed)))
    mounts = {at: Mount() for at in passed if not is_within(at, shown)} | _mounts_of(shown)
    for secret in sorted(outermost(set(hidden))):
        if is_within(secret, shown):
            _hide(secret, mounts, hidden)
    if len(mounts) > MAX_MOUNTS:
        parents = [path.parent for path in mounts]
        raise Refuse(
            f"Jobs cannot be shown so many single files in {max(set(parents), key=parents.count)}. "
            "Move them to a folder of their own."
        )
    return View(dict(sorted(mounts.items())))


def _shows_too_much(path: Path) -> bool:
    return os.path.isdir(path) and is_too_wide(path)


def _hide(secret: Path, mounts: dict[Path, Mount], hidden: Collection[Path]) -> None:
    """Rebuild a secret file's folder without it. A mount over the file would be lost if it is replaced."""
    if os.path.isdir(secret):
        mounts[secret] = Mount()
        return
    folder = next(parent for parent in secret.parents if os.path.isdir(parent))
    mounts[folder] = Mount(rebuilt=True)
    with suppress(OSError):
        others = (path for path in folder.iterdir() if path not in hidden and path not in mounts)
        mounts |= _mounts_of(others)


def _mounts_of(paths: Iterable[Path]) -> dict[Path, Mount]:
    return {path: mount for path in paths if (mount := _mount_of(path))}


def _mount_of(path: Path) -> Mount | None:
    """Sockets, pipes and devices get none."""
    if os.path.islink(path):
        return Mount(symlink=os.readlink(path))
    return Mount(inode=path.stat().st_ino) if os.path.isfile(path) or os.path.isdir(path) else None


def _fewer(paths: set[Path]) -> set[Path]:
    """While there are too many, replace paths by their common folder, the deepest and fullest first."""
    paths = set(paths)
    for depth in range(max((len(path.parts) for path in paths), default=0) - 1, 1, -1):
        held: dict[Path, set[Path]] = defaultdict(set)
        for path in paths:
            held[Path(*path.parts[:depth])].add(path)
        for folder, members in sorted(held.items(), key=lambda item: (-len(item[1]), item[0])):
            if len(paths) > FEW_MOUNTS and len(members) > 1 and not is_too_wide(folder):
                paths -= members
                paths.add(folder)
    return paths
