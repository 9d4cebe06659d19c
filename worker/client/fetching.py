"""Writes a task's outputs and logs to a folder, and never over the files of another."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from worker.client.view import TaskView
from worker.contracts.artifacts import Artifacts
from worker.model.history import JobHistory
from worker.model.jobs import Attempt, JobState
from worker.reading import MB
from worker.services import Services
from worker.store.bundle import BUNDLE, DESCRIPTION
from worker.store.results import (
    LOGS,
    MAIN_LOG,
    OUTPUTS,
    Chunks,
    DamagedResult,
    checksums,
    noticing_loss,
    result_files,
)

TASK_LOG = "task.log"


@dataclass(frozen=True)
class Fetched:
    """What a fetch has written, and what it could not."""

    folder: Path
    """The one asked for, or the task's own within it if that holds other files of the same names."""
    files: list[Path] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each result that is lost or damaged, by job id."""


def own_folder(out: Path, task: str) -> Path:
    return out / task.replace(":", "_")


def save_outputs(services: Services, view: TaskView, out: Path, ids: Sequence[str] = ()) -> Fetched:
    artifacts = services.artifacts.of(view.record.name)
    jobs = [job for i in ids or view.jobs if (job := view.jobs[i]).state.final or job.has_succeeded]
    own = own_folder(out, view.record.name)
    taken = own.is_dir() or (out.is_dir() and any(_clashes(artifacts, job, out) for job in jobs))
    fetched = Fetched(own if taken else out)
    for job in jobs:
        if (attempt := job.last_attempt) and "result" not in attempt.awaited:
            with _noting_damage(fetched, job.id, attempt):
                if job.state is JobState.FINISHED and not attempt.result:
                    raise DamagedResult("it never reached the artifact store")
                for name, chunks in result_files(artifacts, attempt.result, OUTPUTS):
                    with _noting_damage(fetched, job.id, attempt):
                        fetched.files.append(_write(fetched.folder / name, chunks))
    return fetched


def _clashes(artifacts: Artifacts, job: JobHistory, out: Path) -> bool:
    """Whether a file is in the way that no attempt of this job has made.

    Judged by content, which also holds for a folder that was copied, or that several machines write to.
    """
    made = [_checksums(artifacts, attempt) for attempt in job.attempts]
    for name in made[-1] if made else ():
        if os.path.lexists(out / name):
            if _checksum(out / name) not in [files[name] for files in made if name in files]:
                return True
        elif any((out / folder).is_file() for folder in Path(name).parents):
            return True
    return False


def _checksums(artifacts: Artifacts, attempt: Attempt) -> dict[str, tuple[int, int]]:
    with suppress(DamagedResult):
        return checksums(artifacts, attempt.result, OUTPUTS)
    return {}


def _checksum(path: Path) -> tuple[int, int] | None:
    if not path.is_file():
        return None
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(MB):
            crc = zlib.crc32(chunk, crc)
    return path.stat().st_size, crc


def save_logs(services: Services, view: TaskView, out: Path, ids: Sequence[str] = ()) -> Fetched:
    record, artifacts = view.record, services.artifacts.of(view.record.name)
    log = services.store.log(record.name).encode()
    fetched = Fetched(own_folder(out, record.name) if _has_other_logs(out, record.name, log) else out)
    fetched.files.append(_write(fetched.folder / TASK_LOG, iter([log])))
    for round_ in record.rounds:
        for name, ref in {DESCRIPTION: round_.description, BUNDLE: round_.bundle, **round_.spool}.items():
            path = fetched.folder / f"round.{round_.number}" / name
            try:
                fetched.files.extend([_write(path, _content(artifacts, ref))] if ref else [])
            except DamagedResult as error:
                fetched.damaged[f"round {round_.number}"] = f"its {name} cannot be read: {error}"
    for job_id in ids or view.jobs:
        for number, attempt in enumerate(view.jobs[job_id].attempts):
            stem = f"job_out.{job_id}.{number}"
            with _noting_damage(fetched, job_id, attempt):
                for name, chunks in result_files(artifacts, attempt.result, LOGS):
                    path = fetched.folder / (f"{stem}.txt" if name == MAIN_LOG else f"{stem}/{name}")
                    fetched.files.append(_write(path, chunks))
    return fetched


def save_running_log(fetched: Fetched, job: JobHistory, text: str) -> None:
    """Under the name that it will have when the attempt has ended."""
    path = fetched.folder / f"job_out.{job.id}.{len(job.attempts)}.txt"
    fetched.files.append(_write(path, iter([text.encode()])))


def _has_other_logs(out: Path, task: str, log: bytes) -> bool:
    if (description := out / "round.0" / DESCRIPTION).is_file():
        return f'"{task}"'.encode() not in description.read_bytes()
    return (out / TASK_LOG).is_file() and not log.startswith((out / TASK_LOG).read_bytes())


def stored_names(view: TaskView, ids: Sequence[str] = ()) -> dict[str, list[str]]:
    """Return the LFNs of the files that jobs have written to a storage site, by job id."""
    stored = {}
    for job in (view.jobs[job_id] for job_id in ids or view.jobs):
        said = job.last_attempt.message if job.last_attempt and job.has_succeeded else ""
        by_rucio = r"|Left at \S+ for Rucio, which takes them to" * (job.state is JobState.FINISHED)
        if found := re.match(rf"(?:Stored at \S+ in{by_rucio}) (\S+): (.*)", said):
            stored[job.id] = [found[1] + name for name in found[2].split(", ")]
    return stored


def damage_of(attempt: Attempt, error: DamagedResult) -> str:
    return f"what {attempt.condor_id} sent back is damaged or lost: {error}"


@contextmanager
def _noting_damage(fetched: Fetched, job_id: str, attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except DamagedResult as error:
        fetched.damaged[job_id] = damage_of(attempt, error)


def _content(artifacts: Artifacts, ref: str) -> Chunks:
    with noticing_loss(), artifacts.open(ref) as content:
        yield from iter(lambda: content.read(MB), b"")


def _write(path: Path, chunks: Chunks) -> Path:
    """All at once, so that damage or Ctrl-C leaves neither half a file nor less than there was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".taskworker.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
