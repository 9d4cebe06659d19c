"""The names that CRAB gives to a task's account, scope, containers and blocks in Rucio."""

import hashlib
import posixpath
import re
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from worker.api import FileKind, OutputFile, TaskRequest, outputs

FILES_PER_BLOCK = 100
LOGS = "#LOGS"


class Owner(NamedTuple):
    account: str
    scope: str


def owner_of(request: TaskRequest) -> Owner:
    area, _, name = outputs.base_folder(request).split("/")[2:5]
    return Owner(f"{name}_group" if area == "group" else name, f"{area}.{name}")


def final_lfns(request: TaskRequest, job_id: str, again_in: int = 0) -> set[str]:
    folder = f"{outputs.task_folder(request, ())}/{outputs.job_folder(job_id, again_in)}"
    return {f"{folder}/{name}" for name in outputs.job_files(request, job_id)}


def further_lfns(request: TaskRequest, job_id: str, again_in: int, number: int) -> set[str]:
    folder = f"{outputs.task_folder(request, ())}/{outputs.job_folder(job_id, again_in)}"
    return {f"{folder}/{name}" for name in outputs.continuations(request, job_id, number)}


def first_lfn(request: TaskRequest, job_id: str, lfn: str) -> str:
    """Return the LFN of the file that this one continues, or else its own."""
    name = outputs.name_in_folder(request, job_id, lfn)
    return lfn.removesuffix(name) + (outputs.first_file(request, job_id, name) or name)


def transfer_container(request: TaskRequest, files: Sequence[OutputFile]) -> str:
    """Return the container that holds all the task's files. The rule on it causes the transfers."""
    published = (name for file in files if (name := outputs.dataset_of(request, file)))
    return _with_suffix(next(published, _no_dataset(request.name)), f"_TRANSFER.{_digest(request.name)}")


def is_transfer_container(name: str) -> bool:
    return bool(re.search(r"_TRANSFER\.[0-9a-f]{8}/USER\Z", name))


def publish_container(request: TaskRequest, job_id: str, file: OutputFile) -> str | None:
    """Return the container that gathers this output from all jobs. A file joins it once it has arrived."""
    if file.kind is FileKind.LOG:
        return None
    if dataset := outputs.dataset_of(request, file):
        return dataset
    unnumbered = re.sub(
        rf"_{job_id}(\.[^.]*)?$", r"\1", posixpath.basename(first_lfn(request, job_id, file.lfn))
    )
    return _with_suffix(_no_dataset(request.name), f"_{unnumbered}")


def block(container: str, task: str, round_: int, job_id: str, files_per_job: int = 1) -> str:
    """Return a job's block. The name depends only on the arguments, so a retry finds the same block."""
    stage, _, number = job_id.rpartition("-")
    group = (int(number) - 1) // max(FILES_PER_BLOCK // files_per_job, 1)
    rest = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{task}/{stage}/{group}")).split("-", 2)[2]
    return f"{container}#{_digest(task)}-{round_:04x}-{rest}"


def round_of(name: str, task: str) -> int | None:
    """Return the round of a block; None for the logs, and for another task's block in a shared container."""
    found = re.search(f"#{_digest(task)}-([0-9a-f]{{4}})-", name)
    return int(found[1], 16) if found else None


def is_block_of(name: str, task: str) -> bool:
    return round_of(name, task) is not None or name.endswith(f"_TRANSFER.{_digest(task)}/USER{LOGS}")


def _with_suffix(dataset: str, suffix: str) -> str:
    head, _, tier = dataset.rpartition("/")
    return f"{head}{suffix}/{tier}"


def _no_dataset(task: str) -> str:
    return f"/FakeDataset/fakefile-FakePublish-{_digest(task, 32)}/USER"


def _digest(task: str, length: int = 8) -> str:
    return hashlib.md5(task.encode(), usedforsecurity=False).hexdigest()[:length]
