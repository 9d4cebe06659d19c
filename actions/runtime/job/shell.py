"""Runs a job that brings its own command, by the rules of DIRAC's job descriptions."""

import contextlib
import functools
import glob
import os
import posixpath
import shutil
import string
import tarfile
from typing import Dict, Iterable, List, Mapping, Optional

from .failure import BAD_REPORT, BAD_SANDBOX, CANNOT_EXECUTE, NO_EXECUTABLE, NO_OUTPUT, Failure
from .folders import RESERVED
from .job import DESCRIPTION, Job, files_in, is_new, note_earlier, was_there
from .log import readable, shell_line
from .outputs import check_whole, missing_outputs, return_outputs
from .paths import Path
from .process import BLOCK, failed, measured, run
from .report import PROGRESS_NAME, REPORT_NAME
from .result import printable
from .sandbox import unpack, unpack_archives
from .script import launcher, read_own_reports


def run_command(job: Job) -> None:
    _place_inputs(job, job.spec["command"]["inputs"])
    job.write_description()
    note_earlier(job, [*_all_matches(job), job.folder / REPORT_NAME, job.folder / PROGRESS_NAME])
    try:
        _execute(job)
        if job.spec["files"]:
            read_own_reports(job)
            _check_rest_can_run(job)
    except Failure:
        # Return a failed job's outputs too, since they often explain the failure. An error in collecting them
        # is only logged, so that it does not hide the first one.
        try:
            _collect(job)
        except Failure as also:
            job.log.note(str(also))
        raise
    _collect(job)


def _check_rest_can_run(job: Job) -> None:
    """Fail a job that skipped a file, if its command names a file that it did read.

    The job for the skipped files gets the same command, so it would read that file a second time.
    """
    command, skipped = job.spec["command"], job.report.get("skipped", [])
    text = " ".join([command["executable"], command["arguments"], *command["environment"].values()])
    read = (name for name in job.spec["files"] if skipped and readable(name) not in skipped)
    if any(posixpath.basename(name) in text for name in read):
        raise Failure(
            BAD_REPORT,
            f"The job skipped {skipped[0]}. Its command names its other files, so no job can read it alone.",
        )


def _place_inputs(job: Job, inputs: Mapping[str, str]) -> None:
    """Copy this job's inputs out of the sandbox, which holds those of all the task's jobs."""
    if not inputs:
        return
    staging = job.scratch / "sandbox"
    sources = {Path(source) for source in inputs.values()}
    unpack(job.sandbox, staging, lambda name: not sources.isdisjoint([name, *name.parents]))
    placed = []
    for name, source in inputs.items():
        if not (staging / source).exists():
            raise Failure(BAD_SANDBOX, f"The input {name} is not in the sandbox.")
        placed += _copy(staging / source, job.folder / name)
    shutil.rmtree(staging, ignore_errors=True)
    unpack_archives(job, list(inputs), [os.path.relpath(path, job.folder) for path in placed])


def _copy(source: Path, target: Path) -> List[Path]:
    """Copy a file, or a folder into one that may exist. Return the new files."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir(parents=True, exist_ok=True)
        return [file for part in source.iterdir() for file in _copy(part, target / part.name)]
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target, follow_symlinks=False)
    return [target]


def _execute(job: Job) -> None:
    command = job.spec["command"]
    environment = {**job.program_environment(), **command["environment"]}
    program = _find(job, command["executable"], environment)
    ours = job.folder.resolve() in program.resolve().parents
    line = f"{shell_line(launcher(program) if ours else [str(program)])} {command['arguments']}"
    paths = [job.folder / command["stdout"], job.folder / command["stderr"]]

    def outputs() -> List[Path]:
        """Leave out StdOutput and StdError, because every background process holds them open."""
        return [file for path in _all_matches(job) for file in files_in(path) if file not in paths]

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
        stack.callback(_copy_to_log, job, paths)
        with measured(job):
            status = run(job, [shell, "-c", line], environment, streams=(stdout, stderr), outputs=outputs)
    if status:
        raise failed(job, command["executable"], status)


def _copy_to_log(job: Job, streams: List[Path]) -> None:
    for path in filter(Path.is_file, dict.fromkeys(streams)):
        with path.open("rb") as stream:
            for data in iter(functools.partial(stream.read, BLOCK), b""):
                job.log.write(data)


def _find(job: Job, executable: str, environment: Mapping[str, str]) -> Path:
    name = string.Template(executable).safe_substitute(environment)
    on_path = None if "/" in name else shutil.which(name, path=environment["PATH"])
    program = job.folder / (on_path or name)
    if not program.is_file():
        where = "on this node" if "/" in name else "on the PATH or among the job's inputs"
        raise Failure(NO_EXECUTABLE, f"The executable {name} is not {where}.")
    return program


def _collect(job: Job) -> None:
    sources: Dict[str, Path] = {}
    missing, written = [], []
    for pattern in job.spec["command"]["outputs"]:
        found = {path: _written_in(job, path) for path in _matches(job, pattern)}
        found = {path: new for path, new in found.items() if new or not was_there(job, path)}
        if not found and (glob.escape(pattern) == pattern or (job.folder / pattern).exists()):
            missing.append(pattern)
        for path, new in found.items():
            written += new
            name = _returned_name(job, path)
            if sources.setdefault(name, path).resolve() != path.resolve():
                raise Failure(NO_OUTPUT, f"The outputs {sources[name]} and {path} would both be {name}.")
    files = {
        name: _tarred(job, path, job.scratch / f"output.{number}.tar") if path.is_dir() else path
        for number, (name, path) in enumerate(sources.items())
    }
    job.report["output_bytes"] = sum(path.stat().st_size for path in files.values())
    if job.spec["keep_outputs"]:
        return_outputs(job, files)
    if missing:
        raise missing_outputs(job, missing)
    check_whole(job, written)


def _returned_name(job: Job, path: Path) -> str:
    name = os.path.relpath(path, job.folder)
    if name.split(os.sep)[0] in (os.curdir, os.pardir):
        name = Path(os.path.normpath(path)).name
    return printable(f"{job.id}/{name}.tar" if path.is_dir() else f"{job.id}/{name}")


def _written_in(job: Job, output: Path) -> List[Path]:
    return [
        path
        for path in files_in(output)
        if is_new(job, path) and not _is_private(path.relative_to(output).parts)
    ]


def _all_matches(job: Job) -> List[Path]:
    return [path for pattern in job.spec["command"]["outputs"] for path in _matches(job, pattern)]


def _matches(job: Job, pattern: str) -> List[Path]:
    paths = [job.folder / pattern]
    if not os.path.exists(paths[0]):
        paths = [Path(name) for name in glob.glob(os.path.join(glob.escape(str(job.folder)), pattern))]
        others = {
            job.folder / name for name in {*job.found, DESCRIPTION} - set(job.spec["command"]["inputs"])
        }
        paths = [path for path in paths if path not in others and not path.name.startswith(RESERVED)]
    return sorted(path for path in paths if path.is_file() or path.is_dir())


def _is_private(parts: Iterable[str]) -> bool:
    """Whether a path is a credential or the wrapper's. An output can be the job's whole folder."""
    return any(part.startswith((RESERVED, ".condor_creds", ".chirp")) for part in parts)


def _tarred(job: Job, folder: Path, archive: Path) -> Path:
    def programs_own(member: tarfile.TarInfo) -> Optional[tarfile.TarInfo]:
        path = folder / os.path.relpath(member.name, folder.name)
        is_earlier = path.is_file() and not is_new(job, path)
        return None if is_earlier or _is_private([path.name]) else member

    with tarfile.open(archive, "w") as tar:
        tar.add(str(folder.resolve()), folder.name, filter=programs_own)
    return archive
