"""Reads a task on the user's machine, checks it as a worker will, and enqueues it.

This module is slow to import.
"""

import calendar
import dataclasses
import json
import numbers
import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from redis import RedisError

from worker.client.campaign import by_message
from worker.client.chained import ensure_merge, merge_request, with_input_task
from worker.client.names import request_name
from worker.contracts.plugins import catalog_name
from worker.contracts.registry import DATA_CATALOGS, SHAPERS
from worker.contracts.services import FolderTaken, NameTaken
from worker.contracts.storage import Artifacts
from worker.engine.admission import admitted
from worker.engine.cleanup import storing
from worker.errors import Fail, Refuse, Retry, SettingsError, refuse_all
from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.outputs import merge_folder
from worker.model.record import Record
from worker.model.request import JobPython, TaskRequest
from worker.model.states import Command
from worker.planning import dry_run, format_for, task_file
from worker.results.output_folder import claim, release, with_new_claim, with_output_folder
from worker.schedds.task_dags import abandoned_by, awaiting, known_schedds, silent_schedds
from worker.services import Services
from worker.settings import Settings
from worker.settings.core import ChainSettings
from worker.settings.published import is_undecided, undecided
from worker.settings.task_defaults import with_task_defaults
from worker.stack.shared_disk import job_python, with_shared_disk
from worker.stack.task_paths import TaskPaths, with_cmssw, with_local_paths, with_written
from worker.store import heartbeats
from worker.store.connection import connect
from worker.store.restarts import Restarts
from worker.store.workers import workers_settings

NOT_KNOWN = "No worker has published its limits yet. The task is checked when one takes it."


def settings_for_checks(own: Settings, *, may_start_a_worker: bool) -> Settings:
    """Return the settings of the worker that will take the task, as far as they can be known."""
    if not own.redis_url:
        return own
    try:
        with closing(connect(own)) as redis:
            if may_start_a_worker and not heartbeats.alive(redis):
                return own
            return _without_site_plugins(workers_settings(redis, own))
    except RedisError:  # reported when the task is enqueued
        return undecided(own)


def _without_site_plugins(settings: Settings) -> Settings:
    """Keep only the built-in actions, since the workers may have other plugins, or other plugin settings."""
    ours = takewhile(ChainSettings().submit.__contains__, settings.chains.of(Command.SUBMIT))
    return replace(
        settings,
        chains=ChainSettings(submit=tuple(ours)),
        hooks=replace(settings.hooks, disabled=tuple(SHAPERS.entries())),
    )


def expected_warnings(request: TaskRequest, settings: Settings, artifacts: Artifacts) -> tuple[str, ...]:
    """Return the warnings that a worker will give. Raise Refuse if a worker will refuse the task."""
    request = admitted(request, settings)
    if is_undecided(settings):
        return (*request.warnings, NOT_KNOWN)
    with suppress(Retry, SettingsError, Fail):  # a service or a plugin that only the worker has
        catalog = catalog_name(request, settings)
        if catalog is None or not DATA_CATALOGS.load(catalog).remote:
            return dry_run(request, settings, artifacts).record.warnings
    return request.warnings


_STAMP = "%y%m%d_%H%M%S"

Overrides = Mapping[str, object]
SamplesOf = Callable[[str], Mapping[str, str]]
"""See TaskFile.samples_of."""
T = TypeVar("T")


@dataclass(frozen=True)
class Checked:
    request: TaskRequest
    files: list[Path]
    """The artifacts that the request refers to, in a scratch folder."""
    paths: TaskPaths = field(default_factory=TaskPaths)
    warnings: tuple[str, ...] = ()


def read_each(
    task: object,
    settings: Settings,
    artifacts: Artifacts,
    then: Callable[[TaskRequest, TaskPaths], T],
    *,
    planning: bool = False,
    overrides: Overrides | None = None,
    samples_of: SamplesOf = lambda _: {},
) -> dict[str, T]:
    """Read each sample of a campaign, or the one task under "", and call `then`. Report all mistakes at once.

    `task` is a file's path, a dict of sections, or a CRAB configuration.
    """
    if isinstance(task, str | os.PathLike):
        path, text = Path(task), None
    else:
        path, text = Path("crabConfig.json"), json.dumps(_plain(task, "config"))
    plain = {key: _plain(value, key) for key, value in (overrides or {}).items()}
    file = task_file(path, settings, artifacts, planning=planning, text=text)
    file = dataclasses.replace(file, overrides=plain, samples_of=samples_of)
    done, mistakes = {}, list[tuple[str, str]]()
    python = cache(job_python)  # it starts a process
    for sample, read in format_for(file, settings).samples(file).items():
        try:
            done[sample] = then(*paths_of(read(), path.parent, settings, artifacts, python))
        except Refuse as refusal:
            if not sample:
                raise
            mistakes += [(sample, str(one)) for one in refusal.each]
    refuse_all(by_message(mistakes))
    return done


def paths_of(
    request: TaskRequest,
    folder: Path,
    settings: Settings,
    artifacts: Artifacts,
    python: Callable[[], JobPython] = job_python,
) -> tuple[TaskRequest, TaskPaths]:
    request, paths = with_local_paths(request, folder, artifacts, anchor=settings.is_personal)
    if settings.uses_existing_pool:
        request = with_task_defaults(request, settings.task_defaults)
        wanted = request.sites.share_a_disk
        if settings.task_defaults.shared_disk if wanted is None else wanted:
            request = with_shared_disk(request, paths, python)
    request = with_output_folder(request, folder, request_name(request.name))
    if settings.uses_local_pool and request.output.folder:
        paths = with_written(paths, request.output.folder)
        paths = with_written(paths, merge_folder(request.output.folder)) if request.merge else paths
    if settings.uses_local_pool and request.payload.release:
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
    samples_of: SamplesOf = lambda _: {},
) -> dict[str, Checked]:
    """Read a file as `read_each` does. What the workers would refuse is refused now, before it is stored."""
    settings = settings_for_checks(settings, may_start_a_worker=to_run)

    def checked(request: TaskRequest, paths: TaskPaths) -> Checked:
        if to_run and settings.uses_local_pool:
            request = without_grid_sites(request)
        refs = (request.sandbox, request.data.catalog, request.dataset)
        files = [folder / ref for ref in refs if ref] if request.label else list(folder.glob("*"))
        return Checked(request, files, paths, expected_warnings(request, settings, artifacts))

    return read_each(task, settings, artifacts, checked, overrides=overrides, samples_of=samples_of)


def enqueue(services: Services, checked: Checked, recovers: Record | None = None) -> Record:
    """Store and submit a task, then its merge. One that it `recovers` is marked in the same write."""
    request = checked.request if recovers else with_new_claim(with_input_task(services, checked.request))
    if recovers:
        _check_is_not_behind(services, recovers)
    try:
        record = _stored(services, request, checked.files, recovers)
    except Refuse:
        # A sample's claim is also that of any other command that submits it.
        for refused in () if request.label else filter(None, (request, merge_request(request))):
            release(refused)
        raise
    ensure_merge(services, record)
    return record


def _stored(services: Services, request: TaskRequest, files: list[Path], recovers: Record | None) -> Record:
    while True:
        with suppress(NameTaken, FolderTaken):
            requests = [*filter(None, (request, merge_request(request)))]
            if not any(services.store.exists(one.name) for one in requests):
                for one in requests:
                    services.store.check_folder(one)
                    claim(services, one, is_new=not recovers)
                with storing(services, request.name):
                    for path in files:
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


def without_grid_sites(request: TaskRequest) -> TaskRequest:
    """Drop the grid's sites from a task's site lists, so that `run` can try it on the local pool.

    CRAB demands a whitelist with userInputFiles, so even a task with local files often names such sites.
    """
    from worker.condor.extra_jdl import desired_sites  # loads the bindings

    sites = request.sites
    lines = {line: desired_sites(line) for line in request.extra_jdl}
    dropped = [line for line, names in lines.items() if names and all(map(_is_elsewhere, names))]
    named = (*sites.whitelist, *sites.blacklist, *(name for line in dropped for name in lines[line]))
    elsewhere = set(filter(_is_elsewhere, named))
    if not elsewhere:
        return request
    whitelist, blacklist = (
        tuple(entry for entry in entries if entry not in elsewhere)
        for entries in (sites.whitelist, sites.blacklist)
    )
    warning = f"The jobs run on this machine, so the task's sites {some_of(elsewhere)} have no effect."
    return replace(
        request,
        sites=replace(sites, whitelist=whitelist, blacklist=blacklist),
        extra_jdl=tuple(line for line in request.extra_jdl if line not in dropped),
        warnings=(*request.warnings, warning),
    )


def _is_elsewhere(entry: str) -> bool:
    """A name with _XX_, as the local sites have, is kept, so that a typing mistake in it is refused."""
    from worker.stack.slots import LOCAL_SITES

    return "_xx_" not in entry.lower() and not any(fnmatchcase(site.name, entry) for site in LOCAL_SITES)
