"""Prepares a CMSSW configuration and the user's area for the jobs, as CRAB's client does."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from plugins.formats.crab.inputs import Folders
from plugins.formats.crab.python import release_in_use, run_script
from plugins.formats.crab.request import JOB_TYPES, Prepared
from plugins.formats.crab_schema import CrabFile, JobType
from worker.api import Frozen, Mistakes, Refuse, Settings, TaskFile, quoted, replace

WHOLE_FOLDERS = ("bin", "python", "cfipython", "lib", "biglib", "module", "config/SCRAM/hooks")
FOLDERS_IN_SRC = ("data", "interface", "python")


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
