"""The folders at storage sites that tasks have claimed. A claim stays when its task is deleted."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from worker.contracts.services import FolderTaken
from worker.contracts.storage import RedisCommand
from worker.errors import Refuse
from worker.model.outputs import stores_files, task_folder
from worker.model.request import TaskRequest
from worker.store import keys

_COMPLETE = "complete"
"""A member of the set once the folders of earlier releases' tasks have been added to it."""
_SHARED = "shared "
"""The prefix of a member whose folder several of those tasks share."""
_AT_ONCE = 1000


def folder_of(request: TaskRequest) -> str | None:
    """Return the task's folder with a slash at its end, if it sends files to a storage site."""
    with suppress(Refuse):  # a task without a valid folder is refused before it has a job
        return f"{task_folder(request, ())}/" if stores_files(request) and not request.output.folder else None
    return None


def claim(redis: Any, folder: str) -> tuple[RedisCommand, int]:
    """Return the command that claims a folder, and the number of claims that its write must expect.

    The site does not count, since two sites can name one storage, and DBS knows a file by its LFN alone.
    """
    count = redis.zcard(keys.FOLDERS)
    above = [folder[: at + 1] for at, letter in enumerate(folder[:-1]) if letter == "/"]
    for outer, score in zip(above, redis.zmscore(keys.FOLDERS, above), strict=True):
        if score is not None:
            raise Refuse(
                f"This task's outputs would lie within {outer}, the folder of another task, whose files "
                "they could replace. Choose another outLFNDirBase."
            )
    # Names that begin with the folder sort before the one that has "0" in the place of its last slash.
    if redis.zrangebylex(keys.FOLDERS, f"[{folder}", f"({folder[:-1]}0", start=0, num=1):
        raise FolderTaken(folder)
    return ("ZADD", keys.FOLDERS, 0, folder), count


def add_earlier_claims(redis: Any, requests: Iterable[TaskRequest]) -> None:
    """Claim the folders of the tasks that earlier releases stored. `requests` is read only once ever."""
    if redis.zscore(keys.FOLDERS, _COMPLETE) is not None:
        return
    folders = sorted(filter(None, map(folder_of, requests)))
    shared = {_SHARED + one for pair in pairwise(folders) if pair[1].startswith(pair[0]) for one in pair}
    members = [*folders, *shared, _COMPLETE]
    for start in range(0, len(members), _AT_ONCE):
        redis.zadd(keys.FOLDERS, dict.fromkeys(members[start : start + _AT_ONCE], 0))


def check_is_not_shared(redis: Any, folder: str) -> None:
    if redis.zscore(keys.FOLDERS, _SHARED + folder) is not None:
        raise Refuse(
            f"This task shares the folder {folder} with another, so each may have replaced files of the "
            "other, and a further run could too. Check them with `taskworker outputs NAME --verify`, and "
            "submit a new task.",
            "folder_taken",
        )
