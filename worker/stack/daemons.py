"""Finds HTCondor's daemons: the installed ones, or else Debian 13's, unpacked once into a cache."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from worker.errors import Fail

_PACKAGES = (
    "condor,python3,python-is-python3,bubblewrap,"
    "base-files,bash,dash,coreutils,tar,gzip,grep,sed,findutils,libc-bin"
)
_COMPILED = ".bytecode"


def system_with_daemons() -> Path:
    """Return the root of a file tree that has /usr/sbin/condor_master."""
    if Path("/usr/sbin/condor_master").exists():
        return Path("/")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crab-taskworker"
    tree = cache / "trixie-1"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            _unpack(cache / "partial").rename(tree)
        if not (tree / _COMPILED).exists():
            _compile_python(tree)
    return tree


def _unpack(partial: Path) -> Path:
    if not shutil.which("mmdebstrap"):
        raise Fail(
            "A local pool needs HTCondor's daemons. Run `apt-get install mmdebstrap`, or set collector."
        )
    print("Fetching HTCondor's daemons from Debian 13. This happens once, and takes 280 MB.", file=sys.stderr)
    shutil.rmtree(partial, ignore_errors=True)
    # Nothing of the packages is run, so the warning about doing this as root does not apply.
    options = ["--quiet", "--mode=chrootless", "--variant=extract", "--skip=check/chrootless"]
    command = ["mmdebstrap", *options, f"--include={_PACKAGES}", "trixie", str(partial)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Fail(f"mmdebstrap could not fetch HTCondor:\n{result.stderr[-1000:]}")
    return partial


def _compile_python(tree: Path) -> None:
    """Do what Debian's install scripts would. Otherwise every job and script compiles all that it imports.

    Files are only added, each atomically, so pools that use the tree can keep running.
    """
    if not shutil.which("bwrap"):
        return
    sandbox = ["bwrap", "--unshare-user", "--die-with-parent", "--bind", str(tree), "/", "--clearenv"]
    # Unchecked, because a copy of the cache may have other time stamps, and the sources never change.
    options = ["-q", "--invalidation-mode=unchecked-hash"]
    libraries = [f"/{folder.relative_to(tree)}" for folder in tree.glob("usr/lib/python3.*")]
    command = [*sandbox, "/usr/bin/python3", "-B", "-m", "compileall", *options, *libraries]
    # A failure is ignored here. If bubblewrap does not work, starting the pool reports that.
    if subprocess.run(command, capture_output=True, check=False).returncode == 0:
        (tree / _COMPILED).touch()


if __name__ == "__main__":
    system_with_daemons()
