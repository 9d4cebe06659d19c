"""`taskworker submit`."""

import calendar
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import click

from worker.cli.common import exit_status, file_argument, json_option, note, say, wait_for_end
from worker.cli.early_checks import foreseen_warnings, judging_settings
from worker.cli.views import show, task_lines, view_of
from worker.contracts.artifacts import Artifacts
from worker.contracts.commands import NameTaken
from worker.engine.storing import storing
from worker.model.base import replace
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.planning import read_as_asked, read_task, scratch_artifacts
from worker.services import Services
from worker.settings import Settings
from worker.settings.loading import load_settings
from worker.stack.grid_sites import without_grid_sites
from worker.stack.slots import uses_local_pool
from worker.stack.task_paths import TaskPaths, with_cmssw, with_local_paths
from worker.stack.unseen import unseen_warnings

_STAMP = "%y%m%d_%H%M%S"


@dataclass(frozen=True)
class Checked:
    request: TaskRequest
    files: list[Path]
    """The artifacts that it refers to."""
    paths: TaskPaths = field(default_factory=TaskPaths)


def read_with_paths(
    file: Path, settings: Settings, artifacts: Artifacts, *, planning: bool = False
) -> tuple[TaskRequest, TaskPaths]:
    return _with_paths(read_task(file, settings, artifacts, planning=planning), file, settings, artifacts)


def _with_paths(
    request: TaskRequest, file: Path, settings: Settings, artifacts: Artifacts
) -> tuple[TaskRequest, TaskPaths]:
    local = uses_local_pool(settings)
    request, paths = with_local_paths(request, file.parent, artifacts, anchor=local)
    return request, with_cmssw(
        paths, settings.stageout.cms_setup
    ) if local and request.payload.release else paths


def check(
    file: Path, settings: Settings, artifacts: Artifacts, folder: Path, *, to_run: bool = False
) -> Checked:
    """Refuse here, before anything is stored, what the workers are known to refuse."""
    settings = judging_settings(settings, may_start_a_worker=to_run)
    request, paths = _with_paths(read_as_asked(file, settings, artifacts), file, settings, artifacts)
    if to_run and uses_local_pool(settings):
        request = without_grid_sites(request)
    files = list(folder.glob("*"))
    for warning in foreseen_warnings(request, settings, artifacts):
        note(f"Warning: {warning}")
    return Checked(request, files, paths)


def warn_of_unseen(checked: Checked, settings: Settings) -> None:
    for warning in unseen_warnings(checked.paths, settings):
        note(f"Warning: {warning}")


def enqueue(services: Services, checked: Checked) -> Record:
    request = checked.request
    while True:
        if services.store.get(request.name) is None:
            with storing(services, request.name), suppress(NameTaken):
                for path in checked.files:
                    services.artifacts.of(request.name).put_file(path)
                return services.commands.submit(request)
        request = replace(request, name=_one_second_later(request.name))


def _one_second_later(name: str) -> str:
    """Names carry the time to the second, and a user may submit the same file twice within one."""
    stamp, _, rest = name.partition(":")
    return f"{time.strftime(_STAMP, time.gmtime(calendar.timegm(time.strptime(stamp, _STAMP)) + 1))}:{rest}"


@click.command()
@file_argument
@click.option("--wait", is_flag=True, help="Return when the task has ended, with its exit status.")
@json_option
def submit(file: Path, wait: bool, as_json: bool) -> None:
    """Enqueue a task, and print its name."""
    services = Services(load_settings())
    with scratch_artifacts() as (artifacts, folder):
        checked = check(file, services.settings, artifacts, folder)
        warn_of_unseen(checked, services.settings)
        name = enqueue(services, checked).name
    if not as_json:
        say(name)
    if wait:
        wait_for_end(services, name)
    view = view_of(services, name)
    if as_json:
        show(view, as_json=True)
    elif wait:
        note("\n".join(task_lines(view, long=False)))
    if wait:
        sys.exit(exit_status(view.record))
