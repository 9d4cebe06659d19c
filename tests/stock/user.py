"""An ordinary user of the pool's machine, who has installed the wheel of this checkout."""

import fcntl
import hashlib
import shutil
import subprocess
import sys

from tests.support.old_python import CACHE
from tests.support.service import ROOT

_PIP = [sys.executable, "-m", "pip", "--quiet"]
_CONSTRAINTS = ROOT / "config/constraints.txt"
_FOR_THE_WHEEL = ("pyproject.toml", "README.md", "worker", "actions", "plugins")


class User:
    """~/venv has the wheel, with the extra `example`. ~/examples is a copy of config/examples."""

    def __init__(self, pool, name):
        self._pool, self.name = pool, name
        self.home = pool.folder / "root/home" / name
        _copy_tracked(["."], ROOT / "config/examples", self.home / "examples")
        self.own("examples")
        self._install(_build_wheel(pool.folder / f"source-{name}", self.home / "wheels"))

    def command(self, script):
        """Return the command line that runs a bash script in the home, with ~/venv active."""
        return self._pool.command(self.name, "bash", "-c", f". venv/bin/activate && {script}")

    def sh(self, script, **options):
        """Run that. `options` are those of the pool's `run`."""
        result = self._pool.run(self.name, "bash", "-c", f". venv/bin/activate && {script}", **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def own(self, path):
        """Give the user what a test has written below the home."""
        self._pool.run("root", "chown", "-R", f"{self.name}:", f"/home/{self.name}/{path}")

    def processes(self):
        """Among them are the user's DAGMans, shadows and jobs."""
        return self._pool.processes_of(self.name)

    def _install(self, wheel):
        """The libraries take long to install, so an environment that has them is kept in the cache."""
        python = self._pool.run(self.name, "python3", "-V").stdout.split()[1]
        libraries = (
            _CONSTRAINTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes().partition(b"scripts]")[0]
        )
        kept = CACHE / f"stock-venv-{self.name}-{python}-{hashlib.sha256(libraries).hexdigest()[:12]}"
        install = f"pip install --quiet --no-index --find-links wheels 'wheels/{wheel.name}[example]'"
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "stock-venv.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not kept.exists():
                # The pool's machine knows nothing of this one's package index, so it is handed the files.
                options = ["--python-version", python, "--only-binary", ":all:", "--constraint", _CONSTRAINTS]
                subprocess.run(
                    [*_PIP, "download", *options, "-d", wheel.parent, f"{wheel}[example]"], check=True
                )
                self._pool.run(self.name, "python3", "-m", "venv", "venv")
                self.sh(install, timeout=900)
                shutil.rmtree(partial := CACHE / "stock-venv-partial", ignore_errors=True)
                subprocess.run(["cp", "-a", self.home / "venv", partial], check=True)
                partial.rename(kept)
                return
        subprocess.run(["cp", "-a", kept, self.home / "venv"], check=True)
        self.sh(f"{install} --force-reinstall --no-deps")


def _build_wheel(source, folder):
    """It is built from a copy, since setuptools writes beside the source."""
    _copy_tracked(_FOR_THE_WHEEL, ROOT, source)
    subprocess.run([*_PIP, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


def _copy_tracked(names, folder, copy):
    """Copy the files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *names]
    for name in subprocess.check_output(command, cwd=folder, text=True).split("\0"):
        if (folder / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, copy / name)
