"""Reads a task file, and runs on it the actions that need no server."""

import getpass
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import structlog

from worker import clock
from worker.contracts.actions import Context
from worker.contracts.plugins import TaskFile, TaskFormat
from worker.contracts.registry import ACTIONS, FORMATS
from worker.contracts.storage import Artifacts, DagSlot
from worker.engine.admission import admitted
from worker.engine.commands import new_record
from worker.engine.runner import run_action
from worker.errors import Refuse
from worker.model.jobs import Nodes
from worker.model.record import Change, Record
from worker.model.request import Submitter, TaskRequest
from worker.model.states import Command
from worker.reading import read_text
from worker.services import Services
from worker.settings import Settings
from worker.store.artifacts import FolderStore


class _TaskInMemory:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.rounds: dict[int, Nodes] = {}

    def update(self, change: Change, dag_slot: DagSlot | None = None) -> Record:
        self.record = change(self.record)
        return self.record

    def nodes(self, numbers: Sequence[int]) -> dict[int, Nodes]:
        return {number: dict(self.rounds[number]) for number in numbers}


@contextmanager
def scratch_artifacts() -> Iterator[tuple[Artifacts, Path]]:
    """Yield artifacts that are thrown away afterwards, and the folder that holds them."""
    with tempfile.TemporaryDirectory(prefix="taskworker-") as root:
        yield FolderStore(Path(root)).of("scratch"), Path(root, "scratch")


def read_task(path: Path, settings: Settings, artifacts: Artifacts, *, planning: bool = False) -> TaskRequest:
    """Return the checked request in a file of any installed format, or raise Refuse."""
    file = task_file(path, settings, artifacts, planning=planning)
    return admitted(format_for(file, settings).read(file), settings)


def task_file(
    path: Path, settings: Settings, artifacts: Artifacts, *, planning: bool = False, text: str | None = None
) -> TaskFile:
    """With `text`, the file need not exist."""
    if text is None:
        text = read_text(path, "The task file", settings.limits.max_task_file_mb)
    return TaskFile(path, text, Submitter(name=getpass.getuser()), clock.now(), artifacts, planning)


def format_for(file: TaskFile, settings: Settings) -> TaskFormat:
    services = Services(settings, offline=True)
    for name in sorted(FORMATS.entries(), key=lambda name: FORMATS.load(name).last_resort):
        task_format = services.plugin(FORMATS, name)
        if task_format.recognises(file):
            if file.overrides and not task_format.takes_overrides:
                keys = ", ".join(file.overrides)
                raise Refuse(f"{file.path} has none of CRAB's keys, so {keys} cannot be set.")
            return task_format
    raise Refuse(f"{file.path} is in no known format. A task file ends in .py, .toml, .json or .jdl.")


def dry_run(
    request: TaskRequest, settings: Settings, artifacts: Artifacts, *, before: str | None = None
) -> Context:
    """Run the offline actions of the SUBMIT chain, stopping before the action named `before`."""
    return run_offline(request, Services(settings, offline=True), artifacts, before)


def run_offline(
    request: TaskRequest, services: Services, artifacts: Artifacts, before: str | None
) -> Context:
    settings = services.settings
    task = _TaskInMemory(new_record(request, settings))
    context = Context(request, task, artifacts, services, structlog.wrap_logger(structlog.ReturnLogger()))
    for name in settings.chains.of(Command.SUBMIT):
        if name == before:
            break
        action = services.plugin(ACTIONS, name)
        if action.offline and action.applies(request, settings):
            done = run_action(action, context)
            task.update(done.applied_to)
            if done.new_round:
                task.rounds[done.new_round[0].number] = done.new_round[1]
    return context
