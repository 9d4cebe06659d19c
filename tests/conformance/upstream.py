"""Upstream's code, and the environment that it runs in. Both are kept outside the project."""

import os
import subprocess
import sys
from pathlib import Path

COMMITS = {
    "CRABServer": "419cd950e98957a08b0e629901bfc5465e44b3cd",
    "CRABClient": "0cdaf517e9e6d9aa4be13f53e407014c1357cf10",
    "WMCore": "16a70a1e17939e45d6003edde221cd2a0d0aa56c",
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crab-taskworker"
VENV = CACHE / "conformance" / "venv"


def checkouts(given: Path | None) -> Path:
    """Return the folder that has one checkout for each of COMMITS."""
    folder = given or CACHE / "conformance" / "upstream"
    for name, commit in COMMITS.items():
        if not given:
            _check_out(f"https://github.com/dmwm/{name}", commit, folder / name)
        if not (folder / name / "src" / "python").is_dir():
            sys.exit(f"UPSTREAM must hold checkouts named {', '.join(COMMITS)}; {folder / name} is none.")
    return folder.resolve()


def _check_out(url: str, commit: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    git = ["git", "-C", str(folder)]
    subprocess.run([*git, "init", "--quiet"], check=True)
    lacks_it = subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode
    if lacks_it and subprocess.run([*git, "fetch", "--quiet", "--depth=1", url, commit]).returncode:
        sys.exit(f"Cannot fetch {commit} from {url}. With checkouts at hand, give UPSTREAM=DIR.")
    subprocess.run([*git, "checkout", "--quiet", "--force", "--detach", commit], check=True)


def install() -> None:
    wanted, installed = Path(__file__).with_name("requirements.txt"), VENV / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
        pip = [VENV / "bin/python", "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--requirement", wanted], check=True)
        installed.write_text(wanted.read_text())
