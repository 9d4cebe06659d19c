"""A real Python 3.6, as in CMS's rhel7 container. It is fetched from conda-forge once."""

import asyncio
import fcntl
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crab-taskworker"
PREFIX = CACHE / "python-3.6"
COMPLETE = PREFIX / "complete"


@cache
def old_python_folder():
    """Return the folder that holds its python3."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "python-3.6.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not COMPLETE.exists():
            # In a process of its own, since rattler's threads would live on in every fork of ours.
            subprocess.run([sys.executable, "-P", __file__], check=True)
    return PREFIX / "bin"


async def _install():
    import rattler

    system = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["python 3.6.*"], virtual_packages=system)
    await rattler.install(packages, PREFIX, cache_dir=CACHE / "conda", show_progress=False)
    COMPLETE.touch()


if __name__ == "__main__":
    asyncio.run(_install())
