"""What the wrapper knows of its job, and what it has learnt while running it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .failure import INTERNAL, Failure
from .log import Log

FORMAT = 1


@dataclass(frozen=True)
class Job:
    task: dict[str, Any]
    """The body of task.json."""
    spec: dict[str, Any]
    """The JobSpec, with every field."""
    retry: int
    round: int
    sandbox: Path
    scratch: Path
    """The wrapper's own folder, removed at the end."""
    log: Log
    report: dict[str, Any]
    """Filled in as the job goes, so that a failure keeps what was measured before it."""
    returned: dict[str, Path] = field(default_factory=dict)
    """The files that go back through the schedd, by their name in the result."""

    @property
    def id(self) -> str:
        return str(self.spec["id"])

    @property
    def folder(self) -> Path:
        """Where the user's program runs."""
        return self.scratch / "job"

    def environment(self) -> dict[str, str]:
        # Buffered output would be lost in a crash, and would reach the log after the traceback.
        usual = {"PATH": os.defpath, "HOME": str(self.folder), "PYTHONUNBUFFERED": "1"}
        return {**usual, **os.environ, "PWD": str(self.folder)}

    def write_description(self) -> None:
        described = {**self.spec, "task": self.task["name"], "round": self.round, "retry": self.retry}
        (self.folder / "job.json").write_text(json.dumps(described), encoding="utf-8")


def read_body(path: Path) -> Any:
    envelope = json.loads(path.read_bytes())
    if envelope["format"] > FORMAT:
        raise Failure(INTERNAL, f"{path.name} is in format {envelope['format']}, too new for this wrapper.")
    return envelope["body"]


def read_spec(jobs_file: Path, job_id: str, task: dict[str, Any]) -> dict[str, Any]:
    """Return one job of the file, with the defaults that the file leaves out."""
    stored = next((job for job in read_body(jobs_file) if job["id"] == job_id), None)
    if stored is None:
        raise Failure(INTERNAL, f"{jobs_file.name} does not describe job {job_id}.")
    spec = {"id": job_id, **task["job_defaults"], **stored}
    for name, defaults in task["part_defaults"].items():
        if spec[name] is not None:
            spec[name] = {**defaults, **spec[name]}
    return spec
