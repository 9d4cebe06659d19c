"""A folder as storageSite: claims it for one task and its recoveries, and reads the outputs in it.

Only the user's own commands open the folder, never a worker. The job wrapper's `mounted` does the writing.
"""

import getpass
import os
import secrets
import shlex
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from worker.contracts.storage import Unreadable
from worker.errors import Fail, Refuse, quoted
from worker.model.base import Frozen, dump, load, replace
from worker.model.dataset import some_of
from worker.model.job_report import OutputFile
from worker.model.ledger import Evidence, Ledger
from worker.model.outputs import CLAIMS, claim_of, continuations, job_files, of_recovery, stores_files
from worker.model.request import OutputFolder, TaskRequest
from worker.reading import MB
from worker.services import Services
from worker.settings import Settings
from worker.sites.storage import permitted_root
from worker.stack.paths import is_within
from worker.store.recoveries import with_recoveries
from worker.store.results import Chunks, DamagedResult

_NOTE = "task.json"
MAX_PATH = 1000


class _Note(Frozen, frozen=True):
    task: str


def with_output_folder(request: TaskRequest, beside: Path, request_name: str) -> TaskRequest:
    """If storageSite is a path, name the task's folder in it. A relative one starts at `beside`."""
    output, site = request.output, (request.output.destination or "").strip()
    if not (site.startswith(("/", "~", "./", "../")) or site in (".", "..")):
        return request
    if not site.isprintable() or len(site) > MAX_PATH:
        raise Refuse(
            f"Site.storageSite {quoted(site)} must be a path of up to {MAX_PATH} printable characters."
        )
    if (expanded := os.path.expanduser(site)).startswith("~"):
        raise Refuse(f"Site.storageSite {quoted(site)} names the home of a user who does not exist.")
    base = Path("/", str(beside.absolute() / expanded).lstrip("/"))
    base = base.resolve() if ".." in base.parts else base
    if not stores_files(request):
        return replace(request, output=replace(output, destination=None))
    folder = OutputFolder(path=str(base / request_name), claim="none")
    return replace(request, output=replace(output, destination=str(base), folder=folder))


def with_new_claim(request: TaskRequest) -> TaskRequest:
    """A sample keeps its claim until it has a task, so an interrupted `submit` does not lose its folder."""
    if not (folder := request.output.folder):
        return request
    name = (request.label and request.label.claim) or secrets.token_hex(8)
    return replace(request, output=replace(request.output, folder=replace(folder, claim=name)))


def check_is_empty(request: TaskRequest) -> None:
    """Raise Refuse if `claim` would, because the folder holds files."""
    with suppress(OSError):
        if (folder := request.output.folder) and (others := _files_in(Path(folder.path))):
            raise _taken(Path(folder.path), others)


def _files_in(path: Path) -> list[str]:
    return [name for name in os.listdir(path) if name != CLAIMS]


def claim(services: Services, request: TaskRequest, *, is_new: bool = True) -> None:
    """Make the task's folder, or raise Refuse if it is not free. A task that has its folder keeps it."""
    if not (folder := request.output.folder) or request.user.name != getpass.getuser():
        return
    path, own = Path(folder.path), Path(claim_of(folder))
    try:
        _check_local_pool_can_write(services.settings, path)
        if not own.is_dir():
            path.mkdir(parents=is_new, exist_ok=True)
            _take(services, path, own)
            if not services.settings.is_personal:  # The jobs may run under another account.
                for made in (path, own.parent, own):
                    made.chmod(stat.S_IMODE(path.parent.stat().st_mode))
        if is_new or not (own / _NOTE).exists():
            (own / _NOTE).unlink(missing_ok=True)  # A job may have left a symlink there.
            with (own / _NOTE).open("xb") as note:
                note.write(dump(_Note(request.name)))
    except OSError as error:
        raise Refuse(
            f"Site.storageSite: the folder {path} cannot be made: {error.strerror}. This machine and the "
            "nodes must be able to write there."
        ) from None


def _take(services: Services, path: Path, own: Path) -> None:
    """Each way to get the folder is one step that succeeds for only one of two commands."""
    others = _files_in(path)
    if not others:
        with suppress(FileExistsError):
            own.parent.mkdir()
            own.mkdir()
            return
    owners = {earlier: _task_of(earlier) for earlier in own.parent.glob("*")}
    for earlier, task in owners.items():
        is_real = earlier.resolve() == path.resolve() / CLAIMS / earlier.name
        if not others and is_real and task and _has_ended(services, task, earlier):
            with suppress(FileNotFoundError):
                earlier.rename(own)
                for left in filter(Path.is_dir, own.iterdir()):
                    shutil.rmtree(left)
                return
    raise _taken(path, others)


def _taken(path: Path, others: list[str]) -> Refuse:
    whose = next(filter(None, map(_task_of, (path / CLAIMS).glob("*"))), "another task")
    why = f"belongs to {whose}" if (path / CLAIMS).exists() else f"already holds {some_of(others, 3)}"
    return Refuse(
        f"The folder {path} {why}, and outputs never replace or join other files. Choose another "
        f"General.requestName or Site.storageSite, or move the folder away: mv {shlex.quote(str(path))} ...",
        "folder_taken",
    )


def _task_of(claim_: Path) -> str | None:
    with suppress(OSError, ValueError, Fail):
        if (claim_ / _NOTE).is_file():
            with (claim_ / _NOTE).open("rb") as note:
                return load(note.read(1000), _Note).task
    return None


def _has_ended(services: Services, task: str, claim_: Path) -> bool:
    """A task that this service does not know may be running under another."""
    with suppress(Unreadable):
        if (record := services.store.get(task)) and (folder := services.store.request(task).output.folder):
            family = with_recoveries(services.store, record)
            return folder.claim == claim_.name and all(one.ended for one in family)
    return False


def _check_local_pool_can_write(settings: Settings, path: Path) -> None:
    if not settings.uses_local_pool:
        return
    from worker.stack.node import view_of_running_stack

    if (seen := view_of_running_stack(settings)) and not is_within(path, seen.written):
        raise Refuse(
            f"Jobs on the running local pool cannot write to {path}. Check that you can. Then use "
            f"`taskworker run` with no stack up, or start the stack with {path.parent} in stageout.folders."
        )


def release(request: TaskRequest) -> None:
    """Give up the folder of a new task that was refused."""
    if (folder := request.output.folder) and not folder.recovery:
        own = Path(claim_of(folder))
        with suppress(OSError):
            (own / _NOTE).unlink()
            for made in (own, own.parent, own.parent.parent):
                made.rmdir()


def name_of(folder: OutputFolder, file: OutputFile) -> str:
    """Return a file's name within the folder. The path comes from the job's report, which is not trusted."""
    name = file.lfn.removeprefix(f"{folder.path}/")
    if not name.isprintable() or {"", ".", "..", CLAIMS} & {*name.split("/")} or name == file.lfn:
        raise DamagedResult("the job's report puts it outside the task's folder")
    return name


def path_of(settings: Settings, request: TaskRequest, file: OutputFile) -> Path:
    """Return where an output can be read. A job may have put a symlink in its place, or above it."""
    folder = request.output.folder
    assert folder
    name = name_of(folder, file)
    path = Path(os.path.realpath(folder.path), name)
    try:
        root = request.user.name != getpass.getuser() and permitted_root(request, settings)
    except Refuse:
        raise DamagedResult("it is another user's, and not within stageout.folders") from None
    if path != path.resolve() or (root and not path.is_relative_to(os.path.realpath(root))):
        raise DamagedResult(f"a symlink is in the place of {file.lfn}")
    return path


def content(settings: Settings, request: TaskRequest, file: OutputFile) -> Chunks:
    """Yield an output, and then raise DamagedResult unless it is what the job wrote."""
    path, size, adler32 = path_of(settings, request, file), 0, 1
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise DamagedResult(f"{file.lfn} is not a file")
        with path.open("rb") as stored:
            while block := stored.read(MB):
                size, adler32 = size + len(block), zlib.adler32(block, adler32)
                yield block
    except OSError as error:
        raise DamagedResult(f"{file.lfn} cannot be read: {error.strerror}") from None
    if (size, f"{adler32:08x}") != (file.size, file.adler32):
        raise DamagedResult(f"{file.lfn} is not the file that the job wrote")


def lost_folder(family: Ledger) -> str:
    """Say so if the folder that is the task's storageSite no longer shows the task's outputs."""
    folder = family.tasks[0].request.output.folder
    if not (folder and family.accepted) or os.path.isdir(claim_of(folder)):
        return ""
    why = "was moved or deleted, has gone to another task, or is not mounted on this machine"
    return f"The task's folder {folder.path} {why}."


def problems_of(family: Ledger) -> list[str]:
    """Say what would mislead somebody who reads all files in the folder."""
    if not (folder := family.tasks[0].request.output.folder):
        return []
    if not os.path.isdir(claim_of(folder)):
        return [lost] if (lost := lost_folder(family)) else []
    if names := [name for task in family.tasks for name in _uncounted(task)]:
        return [
            f"{folder.path} also holds {some_of(names)}, from jobs that do not count. Leave those files out, "
            "or resubmit the jobs."
        ]
    return []


def _failed_jobs(task: Evidence) -> list[str]:
    return [job_id for job_id in task.specs if job_id not in task.accepted and task.jobs[job_id].state.final]


def _uncounted(task: Evidence) -> Iterator[str]:
    """A job may have stored its files and failed afterwards, or failed when it ran again."""
    request, folder = task.request, task.request.output.folder
    assert folder
    for job_id in _failed_jobs(task):
        names = [name for name, declared in job_files(request, job_id).items() if declared]
        for number in count(1):
            final = [of_recovery(name, folder.recovery) if folder.recovery else name for name in names]
            if not (found := [name for name in final if os.path.isfile(Path(folder.path, name))]):
                break
            yield from found
            names = list(continuations(request, job_id, number))


def make_way_for_recovery(task: Evidence) -> str | None:
    """Stop failed jobs from storing files, and move away what they have stored. Return a warning, if any.

    The recovery does their work under other names, so the folder would hold that data twice.
    """
    folder = task.request.output.folder
    if not folder or task.record.user != getpass.getuser():
        return None
    own = Path(claim_of(folder))
    aside = own / f"uncounted.{secrets.token_hex(4)}"
    try:
        aside.mkdir()
        for job_id in _failed_jobs(task):
            with suppress(FileNotFoundError):
                (own / f"{folder.recovery}.{job_id}").rename(aside / f".{secrets.token_hex(8)}")
        names = list(_uncounted(task))
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder.path, name).rename(aside / name)
    except OSError as error:
        return f"Files of failed jobs may be left in {folder.path}: {error.strerror}. `outputs` names them."
    return f"{some_of(names)} came from jobs that do not count, and were moved to {aside}." if names else None
