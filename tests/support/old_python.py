"""Programs from conda-forge, each fetched once. Among them is a Python 3.6, as in CMS's rhel7 container."""

import asyncio
import fcntl
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crab-taskworker"


def old_python_folder():
    """Return the folder that holds its python3."""
    return from_conda_forge("python", "3.6")


@cache
def from_conda_forge(name, series):
    """Return the folder that holds the package's programs."""
    prefix = CACHE / f"{name}-{series}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            # In a process of its own, since rattler's threads would live on in every fork of ours.
            subprocess.run([sys.executable, "-P", __file__, f"{name} {series}.*", prefix], check=True)
            (prefix / "complete").touch()
    return prefix / "bin"


async def _install(wanted, prefix):
    import rattler

    system = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [wanted], virtual_packages=system)
    await rattler.install(packages, prefix, cache_dir=CACHE / "conda", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
