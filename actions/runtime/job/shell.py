"""Runs a job that brings its own command, by the rules of DIRAC's job descriptions."""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import shutil
import string
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from .failure import BAD_SANDBOX, CANNOT_EXECUTE, NO_EXECUTABLE, Failure
from .job import Job
from .outputs import hand_back, missing_outputs
from .process import BLOCK, failed, measured, run
from .sandbox import unpack, unpack_archives
from .script import launcher


def run_command(job: Job) -> None:
    job.write_description()
    _place_inputs(job, job.spec["command"]["inputs"])
    try:
        _execute(job)
    except Failure:
        # What a failed job wrote often explains the failure, and must not hide it.
        try:
            _collect(job)
        except Failure as also:
            job.log.note(str(also))
        raise
    _collect(job)


def _place_inputs(job: Job, inputs: Mapping[str, str]) -> None:
    """The sandbox serves all jobs of the task; this one gets only its own part."""
    if not inputs:
        return
    staging = job.scratch / "sandbox"
    sources = {PurePosixPath(source) for source in inputs.values()}
    unpack(job.sandbox, staging, lambda name: not sources.isdisjoint([name, *name.parents]))
    for name, source in inputs.items():
        if not (staging / source).exists():
            raise Failure(BAD_SANDBOX, f"The input {name} is not in the sandbox.")
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (staging / source).is_dir():
            shutil.copytree(staging / source, job.folder / name, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(staging / source, job.folder / name)
    shutil.rmtree(staging, ignore_errors=True)
    unpack_archives(job, inputs)


def _execute(job: Job) -> None:
    command = job.spec["command"]
    environment = {**job.environment(), **command["environment"]}
    program = _find(job, command["executable"], environment)
    ours = job.folder.resolve() in program.resolve().parents
    line = f"{shlex.join(launcher(program) if ours else [str(program)])} {command['arguments']}"
    paths = [job.folder / command["stdout"], job.folder / command["stderr"]]
    with contextlib.ExitStack() as stack:
        try:
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
            # In append mode the two streams can share a file.
            stdout, stderr = (stack.enter_context(path.open("ab")) for path in paths)
        except OSError as error:
            raise Failure(CANNOT_EXECUTE, f"{error.filename} cannot be written: {error.strerror}.") from None
        shell = shutil.which("bash") or "/bin/sh"
        with measured(job):
            status = run(job, [shell, "-c", line], environment, streams=(stdout, stderr))
    for path in filter(Path.is_file, dict.fromkeys(paths)):
        with path.open("rb") as stream:
            while data := stream.read(BLOCK):
                job.log.write(data)
    if status:
        raise failed(job, command["executable"], status)


def _find(job: Job, executable: str, environment: Mapping[str, str]) -> Path:
    name = string.Template(executable).safe_substitute(environment)
    on_path = None if "/" in name else shutil.which(name, path=environment["PATH"])
    program = job.folder / (on_path or name)
    if not program.is_file():
        where = "on this node" if "/" in name else "on the PATH or among the job's inputs"
        raise Failure(NO_EXECUTABLE, f"The executable {name} is not {where}.")
    return program


def _collect(job: Job) -> None:
    files: dict[str, Path] = {}
    missing = []
    for pattern in job.spec["command"]["outputs"]:
        found = _matches(job, pattern)
        if not found and glob.escape(pattern) == pattern:
            missing.append(pattern)
        for path in found:
            name = os.path.relpath(path, job.folder)
            if name.split(os.sep)[0] in (os.curdir, os.pardir):
                name = Path(os.path.normpath(path)).name
            if path.is_dir():
                files[f"{job.id}/{name}.tar"] = _tarred(path, job.scratch / f"output.{len(files)}.tar")
            else:
                files.setdefault(f"{job.id}/{name}", path)
    job.report["output_bytes"] = sum(path.stat().st_size for path in files.values())
    if job.spec["keep_outputs"]:
        hand_back(job, files)
    if missing:
        raise missing_outputs(job, missing)


def _matches(job: Job, pattern: str) -> list[Path]:
    paths = [job.folder / pattern]
    if not os.path.exists(paths[0]):
        paths = [Path(name) for name in glob.glob(os.path.join(glob.escape(str(job.folder)), pattern))]
        if "job.json" not in job.spec["command"]["inputs"]:
            paths = [path for path in paths if path != job.folder / "job.json"]
    return sorted(path for path in paths if path.is_file() or path.is_dir())


def _tarred(folder: Path, archive: Path) -> Path:
    with tarfile.open(archive, "w") as tar:
        tar.add(folder.resolve(), folder.name)
    return archive
