"""Runs a user's Python file in a process of its own, on the user's machine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plugins.formats.settings import TaskFileSettings
from worker.api import MAX_DEPTH, MAX_VALUES, Refuse, Settings, TaskFile, read_text

SCRIPTS = Path(__file__).with_name("scripts")
FIRST_ON_PYTHON_3 = 12
_STDERR = 2
_SETTINGS_PREFIX = "TASKWORKER_"
"""Variables with this prefix may hold the service's secrets, so a user's file does not get them."""


def release_in_use() -> str | None:
    """Return the release that `cmsenv` has set up."""
    return os.environ.get("CMSSW_VERSION") or None if os.environ.get("CMSSW_BASE") else None


def run_configuration(file: TaskFile, settings: Settings) -> object:
    """Return the sections of a crabConfig.py."""
    limits = map(str, (MAX_DEPTH, MAX_VALUES, settings.limits.max_task_file_mb))
    return run_script("crab_config.py", file.path, [file.user.name, *limits], file.path.parent, settings)


def run_script(script: str, path: Path, arguments: Sequence[str], beside: Path, settings: Settings) -> Any:
    """Run one of our scripts on the user's file at `path`, and return its result or raise Refuse.

    As under CRAB, it runs in the current folder. If it fails to open a file that exists in `beside`, it runs
    again there.
    """
    if not settings.of(TaskFileSettings).run_python:
        raise Refuse(
            f"{path} would have to be run, and these settings run no user's Python (task_files.run_python). "
            "Its owner can submit it with `crab submit`."
        )
    answer = _answer(script, path, arguments, Path(), settings)
    if answer.get("missing") and os.path.exists(beside / answer["missing"]):
        answer = _answer(script, path, arguments, beside, settings)
    if "error" in answer:
        raise Refuse(answer["error"])
    return answer["result"]


def _answer(script: str, path: Path, arguments: Sequence[str], folder: Path, settings: Settings) -> Any:
    limit_s = settings.of(TaskFileSettings).time_limit_s
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS_PREFIX)}
    with tempfile.TemporaryDirectory(prefix="taskworker-") as scratch:
        answer = Path(scratch, "answer.json")
        command = [_python(), "-B", str(SCRIPTS / script), str(answer), os.path.abspath(path), *arguments]
        try:
            # Its output goes to stderr, because our stdout is for the task's name or for JSON.
            ended = subprocess.run(command, cwd=folder, env=environment, stdout=_STDERR, timeout=limit_s)
        except subprocess.TimeoutExpired:
            raise Refuse(f"{path} was stopped after {limit_s:g} s (task_files.time_limit_s).") from None
        except ValueError:
            raise Refuse(f"{path} cannot be given an argument that holds a NUL character.") from None
        if not answer.exists():
            raise Refuse(f"{path} made Python exit with status {ended.returncode} while it was being read.")
        return json.loads(read_text(answer, f"The content of {path},", settings.limits.max_task_file_mb))


def _python() -> str:
    """Return the Python to use. Only a release's own can import CMSSW, and pickle for that cmsRun."""
    release = release_in_use()
    if release is None:
        return sys.executable
    major = re.match(r"CMSSW_([0-9]+)", release)
    name = "python" if major and int(major[1]) < FIRST_ON_PYTHON_3 else "python3"
    # A virtual environment that was activated after cmsenv hides the release's Python.
    ours = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
    others = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder) != ours)
    if found := shutil.which(name, path=others) or shutil.which(name):
        return found
    raise Refuse(f"{release} is set up, but its {name} is not on the PATH. Run `cmsenv` again.")
