"""Writes a task's logs to a folder, and never overwrites the logs of another task."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from worker.client.view import TaskView
from worker.contracts.artifacts import Artifacts
from worker.model.exit_codes import RESULT_LOST
from worker.model.history import JobHistory
from worker.model.jobs import Attempt
from worker.reading import MB
from worker.services import Services
from worker.store.bundle import BUNDLE, DESCRIPTION
from worker.store.results import (
    LOGS,
    MAIN_LOG,
    OUTPUTS,
    Chunks,
    DamagedResult,
    noticing_loss,
    result_files,
)

TASK_LOG = "task.log"


@dataclass(frozen=True)
class Fetched:
    """What a fetch has written, and what it could not."""

    folder: Path
    """The folder that was asked for, or a subfolder for the task if other files were in the way."""
    files: list[Path] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each result that is lost or damaged, by job id."""
    removed: list[Path] = field(default_factory=list)
    """Outputs that were fetched earlier, and were removed because their jobs have run again or failed."""
    changed: list[Path] = field(default_factory=list)
    """Outputs that no longer count either, but were left in the folder because the user has changed them."""
    jobs: int = 0
    """For outputs: how many jobs were chosen, or else how many the task and its recoveries have."""
    finished_jobs: int = 0
    """How many of those jobs have an accepted attempt."""
    storage_site: str | None = None
    """The site at which those jobs have stored outputs. Such outputs are not fetched."""
    verdict: str = ""
    """Whether the data is whole, and what to type. Empty if jobs were chosen, or a file is `changed`."""


def own_folder(out: Path, task: str) -> Path:
    return out / task.replace(":", "_")


def save_logs(services: Services, view: TaskView, out: Path, ids: Sequence[str] = ()) -> Fetched:
    record, artifacts = view.record, services.artifacts.of(view.record.name)
    log = services.store.log(record.name).encode()
    fetched = Fetched(own_folder(out, record.name) if _has_other_logs(out, record.name, log) else out)
    fetched.files.append(write_file(fetched.folder / TASK_LOG, iter([log])))
    for round_ in record.rounds:
        for name, ref in {DESCRIPTION: round_.description, BUNDLE: round_.bundle, **round_.spool}.items():
            path = fetched.folder / f"round.{round_.number}" / name
            try:
                fetched.files.extend([write_file(path, _content(artifacts, ref))] if ref else [])
            except DamagedResult as error:
                fetched.damaged[f"round {round_.number}"] = f"its {name} cannot be read: {error}"
    for job_id in ids or view.jobs:
        for number, attempt in enumerate(view.jobs[job_id].attempts):
            stem = f"job_out.{job_id}.{number}"
            with noting_damage(fetched, job_id, attempt):
                for name, chunks in result_files(artifacts, attempt.result, LOGS):
                    path = fetched.folder / (f"{stem}.txt" if name == MAIN_LOG else f"{stem}/{name}")
                    fetched.files.append(write_file(path, chunks))
                # The files of a failed attempt are not outputs, but they may show why it failed.
                left = attempt.result if attempt.exit_code not in (0, RESULT_LOST) else None
                for name, chunks in result_files(artifacts, left, OUTPUTS):
                    fetched.files.append(write_file(fetched.folder / stem / OUTPUTS / name, chunks))
    return fetched


def save_running_log(fetched: Fetched, job: JobHistory, text: str) -> None:
    """Write the log under the name that it will have when the attempt has ended."""
    path = fetched.folder / f"job_out.{job.id}.{len(job.attempts)}.txt"
    fetched.files.append(write_file(path, iter([text.encode()])))


def _has_other_logs(out: Path, task: str, log: bytes) -> bool:
    if (description := out / "round.0" / DESCRIPTION).is_file():
        return f'"{task}"'.encode() not in description.read_bytes()
    return (out / TASK_LOG).is_file() and not log.startswith((out / TASK_LOG).read_bytes())


def damage_of(attempt: Attempt, error: DamagedResult) -> str:
    return f"what {attempt.condor_id} sent back is damaged or lost: {error}"


@contextmanager
def noting_damage(fetched: Fetched, job_id: str, attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except DamagedResult as error:
        fetched.damaged[job_id] = damage_of(attempt, error)


def _content(artifacts: Artifacts, ref: str) -> Chunks:
    with noticing_loss(), artifacts.open(ref) as content:
        yield from iter(lambda: content.read(MB), b"")


def write_file(path: Path, chunks: Chunks) -> Path:
    """Replace the file atomically, so that a damaged result or Ctrl-C leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".taskworker.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
