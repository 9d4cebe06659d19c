"""Runs a crabConfig.py or a CMSSW configuration, and gathers the user's CMSSW area, as CRAB's client does.

Each file runs in a process of its own, on the user's machine.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec

from plugins.formats.crab.inputs import Folders
from plugins.formats.crab.request import JOB_TYPES, Prepared
from plugins.formats.crab.schema import CrabFile, JobType
from plugins.settings import TaskFileSettings
from worker.api import (
    MAX_DEPTH,
    MAX_VALUES,
    Frozen,
    Mistakes,
    Refuse,
    Settings,
    TaskFile,
    quoted,
    read_text,
    replace,
)

SCRIPTS = Path(__file__).with_name("scripts")
FIRST_ON_PYTHON_3 = 12
_STDERR = 2
_SETTINGS_PREFIX = "TASKWORKER_"
"""Variables with this prefix may hold the service's secrets, so a user's file does not get them."""

WHOLE_FOLDERS = ("bin", "python", "cfipython", "lib", "biglib", "module", "config/SCRAM/hooks")
FOLDERS_IN_SRC = ("data", "interface", "python")


def release_in_use() -> str | None:
    """Return the release that `cmsenv` has set up."""
    return os.environ.get("CMSSW_VERSION") or None if os.environ.get("CMSSW_BASE") else None


def run_configuration(file: TaskFile, settings: Settings) -> object:
    """Return the sections of a crabConfig.py."""
    limits = map(str, (MAX_DEPTH, MAX_VALUES, settings.limits.max_task_file_mb))
    arguments = [file.user.name, str(files("worker.model") / "crab_modules.py"), *limits]
    return run_script("crab_config.py", file.path, arguments, file.path.parent, settings)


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


class _Process(Frozen, frozen=True):
    """What scripts/pset.py reports about the `process` of a CMSSW configuration."""

    source: str
    has_file_names: bool
    threads: int
    edm_outputs: tuple[str, ...]
    tfile_outputs: tuple[str, ...]


def load_pset(
    config: CrabFile, file: TaskFile, folders: Folders, prepared: Prepared, scratch: Path, settings: Settings
) -> tuple[Prepared, dict[str, Path]]:
    """Load JobType.psetName.

    Returns `prepared` with the release and the outputs, and the files to send, by their names in the job.
    """
    job, release = config.job_type, release_in_use()
    assert job.psetName
    pset = folders.find(job.psetName)
    if not os.path.isfile(pset):
        raise Refuse(f"JobType.psetName names {quoted(job.psetName)}, but {pset} is not a file.")
    if release is None:
        if not file.planning:
            raise Refuse(
                f"JobType.psetName needs CMSSW to read {pset}. Run `cmsenv` in your release area, "
                "and then this command again. `plan` and `match` work without it."
                + " If the script needs no CMSSW, remove psetName."
                * bool(job.scriptExe)
            )
        warning = f"{pset} was not read, as there is no CMSSW here: its outputs and platform are left out."
        return replace(prepared, warnings=(warning,)), {}
    found = run_script("pset.py", pset, [str(scratch), *job.pyCfgParams], file.path.parent, settings)
    process = msgspec.convert(found, _Process)
    _check(job, process, release)
    prepared = replace(
        prepared,
        release=release,
        scram_arch=job.scramArch or os.environ.get("SCRAM_ARCH"),
        microarch=os.environ.get("SCRAM_MIN_SUPPORTED_MICROARCH", "any")
        if job.minMicroarch == "any"
        else job.minMicroarch,
        edm_outputs=process.edm_outputs,
        tfile_outputs=process.tfile_outputs,
        reads_lhe=process.source == "LHESource",
        warnings=tuple(_warnings(config, process)),
    )
    base = Path(os.environ["CMSSW_BASE"])
    area = {f"{release}/{name}": base / name for name in _area_folders(job, base)}
    return prepared, area | {path.name: path for path in scratch.iterdir()}


def _check(job: JobType, process: _Process, release: str) -> None:
    mistakes = Mistakes()
    if job.cmsswRelease not in (None, release):
        mistakes.add(f"JobType.cmsswRelease is {job.cmsswRelease}, but {release} is set up. Remove the key.")
    if process.threads != job.numCores:
        mistakes.add(
            f"JobType.numCores is {job.numCores}, but {job.psetName} has {process.threads} thread(s). "
            "Give it and process.options.numberOfThreads the same value."
        )
    if JOB_TYPES.get(job.pluginName.strip().lower()) == "PrivateMC":
        if process.source == "PoolSource":
            mistakes.add(
                f"{job.psetName} reads files with a PoolSource, and a PrivateMC task has none. "
                "Set JobType.pluginName to Analysis, or use an EmptySource or LHESource."
            )
        elif job.generator == "lhe" and process.source != "LHESource":
            mistakes.add(f"JobType.generator is lhe, but {job.psetName} has no LHESource. Remove the key.")
    elif process.source != "PoolSource" and not process.has_file_names:
        mistakes.add(
            f"The source of {job.psetName} is {process.source}, which reads no files, so the task's input "
            "would not be read. Use a PoolSource, or set JobType.pluginName to PrivateMC."
        )
    mistakes.refuse()


def _warnings(config: CrabFile, process: _Process) -> Iterator[str]:
    job = config.job_type
    collected = (process.edm_outputs or process.tfile_outputs) and not job.disableAutomaticOutputCollection
    if config.general.transferOutputs and not (collected or job.outputFiles):
        yield f"No output is kept: none is collected from {job.psetName}, and JobType.outputFiles is empty."


def _area_folders(job: JobType, base: Path) -> Iterator[str]:
    asked = ("external",) * job.sendExternalFolder + ("venv",) * job.sendVenvFolder
    if job.sendVenvFolder and not (base / "venv").is_dir():
        raise Refuse(f"JobType.sendVenvFolder is set, but {base} has no venv. `scram-venv` makes it.")
    yield from (name for name in (*WHOLE_FOLDERS, *asked) if (base / name).exists())
    for folder, below, _ in os.walk(base / "src"):
        yield from (str(Path(folder, name).relative_to(base)) for name in below if name in FOLDERS_IN_SRC)
        below[:] = [name for name in below if name not in (*FOLDERS_IN_SRC, ".git")]
