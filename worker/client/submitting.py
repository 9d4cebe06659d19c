"""Reads and checks a task on the user's machine, and enqueues it. Slow to import."""

import calendar
import json
import numbers
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from worker.client.early_checks import foreseen_warnings, judging_settings
from worker.contracts.artifacts import Artifacts
from worker.contracts.commands import FolderTaken, NameTaken
from worker.engine.admission import admitted
from worker.engine.storing import storing
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.planning import read_as_asked
from worker.schedds.task_dags import abandoned_by, awaiting, known_schedds, silent_schedds
from worker.services import Services
from worker.settings import Settings
from worker.stack.grid_sites import without_grid_sites
from worker.stack.task_paths import TaskPaths, with_cmssw, with_local_paths
from worker.store.restarts import Restarts

_STAMP = "%y%m%d_%H%M%S"

Overrides = Mapping[str, object]


@dataclass(frozen=True)
class Checked:
    request: TaskRequest
    files: list[Path]
    """The artifacts that the request refers to, in a scratch folder."""
    paths: TaskPaths = field(default_factory=TaskPaths)
    warnings: tuple[str, ...] = ()


def read_with_paths(
    task: object,
    settings: Settings,
    artifacts: Artifacts,
    *,
    planning: bool = False,
    overrides: Overrides | None = None,
) -> tuple[TaskRequest, TaskPaths]:
    """`task` is a file's path, a dict of sections, or a CRAB configuration."""
    request, paths = _as_asked(task, settings, artifacts, planning, overrides)
    return admitted(request, settings), paths


def _as_asked(
    task: object, settings: Settings, artifacts: Artifacts, planning: bool, overrides: Overrides | None
) -> tuple[TaskRequest, TaskPaths]:
    if isinstance(task, str | os.PathLike):
        file, text = Path(task), None
    else:
        file, text = Path("crabConfig.json"), json.dumps(_plain(task, "config"))
    plain = {key: _plain(value, key) for key, value in (overrides or {}).items()}
    request = read_as_asked(file, settings, artifacts, planning=planning, overrides=plain, text=text)
    return paths_of(request, file.parent, settings, artifacts)


def paths_of(
    request: TaskRequest, folder: Path, settings: Settings, artifacts: Artifacts
) -> tuple[TaskRequest, TaskPaths]:
    local = settings.uses_local_pool
    request, paths = with_local_paths(request, folder, artifacts, anchor=local)
    if local and request.payload.release:
        paths = with_cmssw(paths, settings.stageout.cms_setup)
    return request, paths


def _plain(value: Any, name: str) -> object:
    if hasattr(type(value), "listSections_"):
        value = {key: getattr(value, key) for key in value.listSections_()}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{name}.{key}") for key, item in value.items()}
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "__iter__"):
        items = [_plain(item, name) for item in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    raise Refuse(f"{name} is a {type(value).__name__}, and must be text, a number or a list.")


def check(
    task: object,
    settings: Settings,
    artifacts: Artifacts,
    folder: Path,
    *,
    to_run: bool = False,
    overrides: Overrides | None = None,
) -> Checked:
    """Read a task. If the workers would refuse it, refuse it now, before anything is stored."""
    settings = judging_settings(settings, may_start_a_worker=to_run)
    request, paths = _as_asked(task, settings, artifacts, False, overrides)
    if to_run and settings.uses_local_pool:
        request = without_grid_sites(request)
    files = list(folder.glob("*"))
    return Checked(request, files, paths, foreseen_warnings(request, settings, artifacts))


def enqueue(services: Services, checked: Checked, recovers: Record | None = None) -> Record:
    """Store and submit a task. If it `recovers` another, that one is marked in the same transaction."""
    request = checked.request
    if recovers:
        _check_is_not_behind(services, recovers)
    while True:
        with suppress(NameTaken, FolderTaken):
            if not services.store.exists(request.name):
                services.store.check_folder(request)
                with storing(services, request.name):
                    for path in checked.files:
                        services.artifacts.of(request.name).put_file(path)
                    return services.commands.submit(request, recovers=recovers)
        request = replace(request, name=_one_second_later(request.name))


def _check_is_not_behind(services: Services, record: Record) -> None:
    """After Redis was restored, a DAG that the record lacks may be doing the work that seems missing."""
    restarts = Restarts(services.redis)
    in_doubt = restarts.in_doubt(record.name, known_schedds(services) - abandoned_by(record))
    if silent := silent_schedds(services, in_doubt):
        raise Refuse(f"Nothing was recovered. {awaiting(silent)}")
    if restarts.is_behind(record.name):
        raise Refuse("The task's record is catching up with its schedds. Try again in a minute.")


def _one_second_later(name: str) -> str:
    """Task names and output folders carry the time in seconds, so two tasks of one second can collide."""
    stamp, _, rest = name.partition(":")
    return f"{time.strftime(_STAMP, time.gmtime(calendar.timegm(time.strptime(stamp, _STAMP)) + 1))}:{rest}"
