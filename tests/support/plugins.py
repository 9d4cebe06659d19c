"""Third-party plugins for a test."""

import os
import shutil
import subprocess
import sys

from tests.support.service import ROOT


def install(package, folder):
    """Install a package with pip, and return the variable with which a process finds it."""
    source = shutil.copytree(package, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder / 'site'}"}


def lay_out(folder, source, **groups):
    """Like `install`, for the module `mine` with this source. Each group is {name: class}."""
    info = folder / "mine-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    sections = (
        f"[taskworker.{group}]\n" + "".join(f"{name} = mine:{kind}\n" for name, kind in points.items())
        for group, points in groups.items()
    )
    (info / "entry_points.txt").write_text("".join(sections))
    (folder / "mine.py").write_text(source)
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}"}
