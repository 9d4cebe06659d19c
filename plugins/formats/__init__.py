"""Task formats: files that become a TaskRequest."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

from worker.api import SandboxSources


def sources_of(
    files: Mapping[str, Path], with_symlinks: Collection[str] = (), evaluated: Collection[Path] = ()
) -> SandboxSources:
    """Record where a sandbox's files came from, so that `resubmit` can tell when they have changed."""
    return SandboxSources(
        files={name: str(path.absolute()) for name, path in files.items()},
        with_symlinks=tuple(with_symlinks),
        evaluated={str(path.absolute()): hashlib.sha256(path.read_bytes()).hexdigest() for path in evaluated},
    )
