"""Fills the job's folder: the user's files, and those in which CRAB's wrapper tells a script its work."""

import os
import zlib

from .archives import flat_files, tar_of
from .failure import BAD_SANDBOX, TERMINATED, Failure
from .folders import RESERVED
from .job import Job
from .light import Any, Callable, Dict, Iterator, List, Sequence, re, tarfile
from .log import native, shell_word, to_json
from .paths import Path
from .process import run

_ARCHIVE = r"(?i)\.(tar|tgz|tbz|tbz2|txz|tar\.\w+)$"
_NOT_EXPORTED = ("BASHOPTS", "SHELLOPTS", "EUID", "UID", "PPID", "PWD", "BEARER_TOKEN")


class _LeadsOutside(Failure):
    """An archive names a path outside the job's folder. The user's script may still unpack it itself."""


def unpack(archive: Path, folder: Path, wanted: Callable[[Path], bool]) -> List[str]:
    """Return the names of the files that were unpacked."""
    try:
        flat = flat_files(archive)
        if not flat:
            return _unpack_any(archive, folder, wanted)
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: file for file in flat for name in [os.fsdecode(file.name)] if wanted(Path(name))}
        for name, file in files.items():
            path = folder / name
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.write_bytes(file.content)
            os.chmod(path, file.mode & 0o755)
            os.utime(path, (file.mtime, file.mtime))
    except (tarfile.TarError, zlib.error, EOFError, OSError, KeyError) as error:
        raise Failure(BAD_SANDBOX, f"{archive.name} cannot be unpacked: {error}.") from None
    return list(files)


def _unpack_any(archive: Path, folder: Path, wanted: Callable[[Path], bool]) -> List[str]:
    files = []

    def members(tar: "tarfile.TarFile") -> Iterator["tarfile.TarInfo"]:
        for member in tar:
            member.name, member.linkname = native(member.name), native(member.linkname)
            name = Path(member.name)
            if name.is_absolute() or ".." in name.parts:
                why = f"{member.name} lies outside the job's folder"
                raise _LeadsOutside(BAD_SANDBOX, f"{archive.name} cannot be unpacked: {why}.")
            if not wanted(name):
                continue
            path = folder / name
            if member.isdir():
                member.mode |= 0o700
            else:
                files.append(str(name))
                # As tar does: replace a symlink that scram made, and do not write through it.
                if path.is_symlink() or (path.is_file() and member.linkname != member.name):
                    path.unlink()
            yield member

    with tarfile.open(archive, encoding="utf-8") as tar:
        # Newer Pythons would otherwise refuse the symlinks into /cvmfs that a CMSSW area holds.
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)
        tar.extractall(str(folder), members(tar))
    return files


def unpack_archives(job: Job, inputs: Sequence[str], kept: Sequence[str]) -> None:
    """Unpack the tar files among the inputs, and leave them in place. None may replace a file in `kept`.

    A truncated archive fails the job, which would otherwise run with only a part of its files.
    """
    likely = (
        name for name in inputs if any(part in name.lower() for part in (".tar", ".tgz", ".tbz", ".txz"))
    )
    archives = [name for name in likely if re.search(_ARCHIVE, name) and (job.folder / name).is_file()]
    named = {_real(job, Path(name)) for name in kept} if archives else set()

    def is_free(name: Path) -> bool:
        if _real(job, name) in named:
            job.log.note(f"The input {name} is kept, although an archive holds a file of that name too.")
            return False
        return _is_allowed(job, name)

    for name in archives:
        path = job.folder / name
        if not _is_tar(path):
            # The node's tar may know a compression that its Python lacks.
            _unpack_with_tar(job, path)
            continue
        try:
            unpack(path, job.folder, is_free)
        except _LeadsOutside as error:
            job.log.note(f"The rest of {name} is left as it is: {error}")


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(str(path))
    except (zlib.error, EOFError, OSError):
        return False


def _unpack_with_tar(job: Job, path: Path) -> None:
    try:
        run(job, ["tar", "--extract", "--skip-old-files", "--file", str(path)], job.environment())
    except Failure as failure:
        if failure.code == TERMINATED:
            raise
        job.log.note(f"{path.name} is left as it is: {failure}")


def unpack_sandbox(job: Job) -> None:
    job.once(job, unpack_inputs)
    job.write_description()


def unpack_inputs(job: Job) -> Dict[str, str]:
    if job.sandbox.exists():
        inputs = unpack(job.sandbox, job.folder, lambda name: _is_allowed(job, name))
        unpack_archives(job, inputs, inputs)
    return {}


def _real(job: Job, name: Path) -> str:
    return os.path.join(os.path.realpath(job.folder / name.parent), name.name)


def _is_allowed(job: Job, name: Path) -> bool:
    if str(name).startswith(RESERVED):
        job.log.note(f"{name} is not unpacked: names that begin with {RESERVED} are the wrapper's.")
        return False
    return True


def write_crab_files(job: Job) -> None:
    """Write CRAB's files. CRAB's describe all jobs of a task, and these describe only this job."""
    spec = job.spec
    parents = [{"lfn": parent} for parent in spec["parents"]]
    files = [{"lfn": name, "parents": parents} for name in spec["files"]] if parents else spec["files"]
    arguments = _input_args(job)
    job.add_file("input_args.json", to_json([arguments]))
    job.add_file("input_files.tar.gz", tar_of(arguments["inputFileList"], to_json(files)))
    job.add_file("run_and_lumis.tar.gz", tar_of(arguments["runAndLumis"], to_json(spec["lumis"])))
    job.add_file("startup_environment.sh", _exports(job))
    if job.sandbox.exists() and not os.path.lexists(job.folder / "sandbox.tar.gz"):
        (job.folder / "sandbox.tar.gz").symlink_to(job.sandbox)


def _input_args(job: Job) -> Dict[str, Any]:
    spec, cmssw = job.spec, job.task["cmssw"] or {}
    return {
        "CRAB_Id": job.id,
        "jobNumber": job.id,
        "inputFileList": f"job_input_file_list_{job.id}.txt",
        "runAndLumis": f"job_lumis_{job.id}.json",
        # CRAB writes these four as text, so a missing value is "None".
        "firstEvent": str(spec["first_event"]),
        "lastEvent": str(spec["last_event"]),
        "firstLumi": str(spec["first_lumi"]),
        "firstRun": str(spec["first_run"]),
        "eventsPerLumi": cmssw.get("events_per_lumi"),
        "lheInputFiles": cmssw.get("lhe", False),
        "seeding": "AutomaticSeeding",
        "maxRuntime": spec["ramp_down_s"] or -60,
        "userSandbox": "sandbox.tar.gz",
        "cmsswVersion": cmssw.get("release"),
        "scramArch": job.task["scram_arch"],
        "scriptExe": job.task["script"],
        "scriptArgs": job.task["script_args"],
    }


def _exports(job: Job) -> bytes:
    """Scripts source this to leave the release's environment, in which the grid tools do not work."""
    lines = (
        f"export {name}={shell_word(value)}\n"
        for name, value in job.environment().items()
        if name.isidentifier() and max(name) <= "z" and name not in _NOT_EXPORTED
    )
    return os.fsencode("".join(lines))
