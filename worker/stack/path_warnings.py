"""Warns of the paths that a task names and its jobs will not see."""

import os
import shlex
from collections.abc import Collection
from pathlib import Path

from worker.model.dataset import some_of
from worker.settings import Settings
from worker.stack.paths import SYSTEM, Written, is_jobs_own, is_too_wide, is_within
from worker.stack.task_paths import TaskPaths
from worker.stack.user_python import active_program

NAMES_PRINTED = 3
_ON_THE_GRID = frozenset(map(Path, ("/store", "/cvmfs")))


def warnings_about_paths(paths: TaskPaths, settings: Settings) -> list[str]:
    # On another pool, an absolute path may exist on the execute nodes although it is missing here.
    missing = [
        name
        for name in paths.missing
        if settings.is_personal or not name.removeprefix("file:").startswith("/")
    ]
    warnings = []
    if missing:
        warnings.append(
            f"Jobs {'may' if settings.uses_existing_pool else 'will'} not find "
            f"{some_of(missing, NAMES_PRINTED)}: neither this machine nor the sandbox has "
            "such a file. Correct the name; a relative one starts at the task file's folder."
            + " Patterns are not expanded in a catalogue."
            * any("*" in name for name in missing)
        )
    if paths.lacks_cmssw:
        warnings.append(
            "Jobs on the local pool will find no CMSSW. Mount /cvmfs, or name your cmsset_default.sh in the "
            "setting stageout.cms_setup."
        )
    # On an existing pool, each job checks what its node sees.
    return warnings if settings.uses_existing_pool else [*warnings, *_about_unseen(paths, settings)]


def _about_unseen(paths: TaskPaths, settings: Settings) -> list[str]:
    from worker.stack.node import hidden_paths, view_of_running_stack

    local, seen, warnings = settings.uses_local_pool, view_of_running_stack(settings), []
    ours = [path for path in paths.found if not (is_jobs_own(path) or isinstance(path, Written))]
    if seen:
        unseen = [path for path in ours if not seen.view.sees(path)]
    else:
        unseen = [path for path in ours if not is_within(path, SYSTEM if local else SYSTEM | _ON_THE_GRID)]
    if unseen and local:
        warnings += _on_the_local_pool(unseen, hidden_paths(settings), running=seen is not None)
    elif unseen:
        warnings.append(
            f"Jobs run on other machines, and will not see {_names(unseen)} unless those share this one's "
            "disk. Send small files in the sandbox (JobType.inputFiles), and name large ones by LFN or URL."
        )
    if seen and os.path.realpath(seen.python.parent) != os.path.realpath(active_program().parent):
        warnings.append(
            f"Jobs get the packages of {seen.python}, not of {active_program()}. "
            "To change that, start the stack from the environment that they need."
        )
    return warnings


def _on_the_local_pool(unseen: list[Path], hidden: set[Path], *, running: bool) -> list[str]:
    from worker.stack.job_view import route

    barred, showable, folders = [], [], set()
    for path in unseen:
        steps = [step for step, opened in route(path).items() if opened]
        if any(is_within(step, hidden) or is_jobs_own(step) for step in steps):
            barred.append(path)
            continue
        showable.append(path)
        folders |= {_to_show(step) for step in steps}
    warnings = []
    if barred:
        warnings.append(
            f"Jobs will not see {_names(barred)}, since the service's own files, credentials and devices "
            "are never shown. Keep what jobs need elsewhere."
        )
    if folders:
        up = f"`taskworker up {_show_options(folders)}`"
        remedy = f"Stop the stack, and start it with {up}" if running else f"Start the stack with {up}"
        same = " and the same option" if any(map(is_too_wide, folders)) else ""
        alone = f"use `taskworker run` with no stack up{same}"
        warnings.append(f"Jobs will not see {_names(showable)}. {remedy}, or {alone}.")
    return warnings


def _to_show(path: Path) -> Path:
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    return path if is_folder or is_too_wide(path.parent) else path.parent


def _show_options(folders: set[Path]) -> str:
    outermost = sorted(folder for folder in folders if not is_within(folder.parent, folders))
    if len(outermost) > NAMES_PRINTED and not is_too_wide(common := Path(os.path.commonpath(outermost))):
        outermost = [common]
    return " ".join(f"--show {shlex.quote(str(folder))}" for folder in outermost[:20])


def _names(paths: Collection[Path]) -> str:
    return some_of(set(map(str, paths)), NAMES_PRINTED)
