"""Stores files in a folder that the node has mounted. Nothing here creates the task's folder.

The command that submits a task makes a claim there, `.crab_task/<random>`. A node that does not see the claim
does not see the folder, whatever its own disk has under that name.

Each attempt makes a workspace within the claim, and removes those of the job's earlier attempts. Every file
gets to its final name, or leaves it, by a rename through that workspace. So an attempt that has been
superseded, or whose folder has gone to another task, can change no final name.
"""

import contextlib
import errno
import os
import posixpath
import shutil
import socket
from typing import Any, Iterator, Mapping, Tuple

from .failure import STAGE_OUT, STAGE_OUT_FORBIDDEN, TOO_MUCH_OUTPUT, Failure, TransientError
from .job import Job
from .outputs import blocks
from .paths import Path

_PERMANENT = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), TOO_MUCH_OUTPUT),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), STAGE_OUT_FORBIDDEN),
}
_THIS_RUN = os.urandom(8).hex()
"""HTCondor starts an evicted attempt again with the same numbers."""


def _target(job: Job) -> Mapping[str, Any]:
    target: Mapping[str, Any] = job.task["stageout"]["folder"]
    return target


def workspace(job: Job) -> Path:
    target = _target(job)
    return Path(target["claim"], f"{target['recovery']}.{job.id}", f"{job.round}.{job.retry}.{_THIS_RUN}")


def final_name(name: str, recovery: int) -> str:
    """A recovery numbers its jobs anew. The client has its own copy of this rule."""
    first, slash, rest = name.partition("/")
    stem, ending = (first, "") if slash else posixpath.splitext(first)
    return f"{stem}_recover{recovery}{ending}{slash}{rest}" if recovery else name


def begin(job: Job) -> None:
    """Make the workspace. This comes before the program, so that no work is done that cannot be stored."""
    target, own = _target(job), workspace(job)
    within = target["within"] and os.path.join(os.path.realpath(target["within"]), "")
    if within and not os.path.realpath(target["claim"]).startswith(within):
        raise Failure(STAGE_OUT_FORBIDDEN, f"{target['path']} leads out of {target['within']}.")
    with _explained(job):
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            own.parent.mkdir()
        if not own.parent.is_dir():
            raise Failure(
                STAGE_OUT,
                f"The node {socket.gethostname()} does not see the task's folder {target['path']}, so the "
                "program was not started.\nThe folder must be on a disk that the nodes share. If it was "
                "moved or deleted, resubmit the task.",
            )
        own.mkdir()
        others = [other for other in own.parent.iterdir() if other != own]
        if any(_attempt(other) > _attempt(own) for other in others):
            raise _superseded(job)
        for other in others:
            with contextlib.suppress(FileNotFoundError):
                other.rename(own / other.name)
            shutil.rmtree(str(own / other.name), ignore_errors=True)


def _attempt(workspace_: Path) -> Tuple[int, ...]:
    return tuple(int(part) for part in workspace_.name.split(".")[:2] if part.isdecimal())


def copy(job: Job, path: Path, url: str) -> None:
    job.log.note(f"Copying {path.name} to {_target(job)['path']}")
    with _explained(job), open(url, "wb") as file:
        file.writelines(blocks(path))
        file.flush()
        os.fsync(file.fileno())  # A network disk may report only now that it is full.
        if os.fstat(file.fileno()).st_size != path.stat().st_size:
            raise TransientError(STAGE_OUT, f"The copy of {path.name} has another size than the file.")


def rename_if_there(job: Job, url: str, new_url: str) -> bool:
    top = Path(_target(job)["path"])
    with _explained(job):
        if os.path.isdir(url):
            raise Failure(STAGE_OUT, f"{url} is a folder, so the output cannot have that name.")
        if os.path.lexists(url):
            for folder in reversed(Path(new_url).relative_to(top).parents):
                if folder.parts and workspace(job) not in Path(new_url).parents:
                    (top / folder).mkdir(exist_ok=True)
        try:
            os.rename(url, new_url)
        except FileNotFoundError:
            workspace(job).stat()
            return False
    return True


def remove(job: Job, url: str) -> None:
    removed = str(workspace(job) / "removed")
    if rename_if_there(job, url, removed):
        with _explained(job):
            os.unlink(removed)


@contextlib.contextmanager
def _explained(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE) and not os.path.isdir(workspace(job)):
            raise _superseded(job) from None
        message = f"The node {socket.gethostname()} cannot write to {_target(job)['path']}: {error.strerror}."
        code = _PERMANENT.get(error.errno or 0)
        raise Failure(code, message) if code else TransientError(STAGE_OUT, message) from None


def _superseded(job: Job) -> Failure:
    return Failure(
        STAGE_OUT,
        f"This attempt may no longer write to {_target(job)['path']}: the job has been started again, or the "
        "folder has been moved or deleted.",
    )
