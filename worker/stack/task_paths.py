"""Finds the paths on this machine that a task names, also for stored tasks that a new stack resumes.

Only the user's own commands use this, never a worker.
"""

import codecs
import dataclasses
import getpass
import glob
import json
import os
import re
import shlex
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from worker.contracts.storage import Artifacts
from worker.engine.each_task import only_this_task
from worker.model.base import replace
from worker.model.file_names import FILE_PREFIX
from worker.model.outputs import merge_folder
from worker.model.request import LOCAL, OutputFolder, TaskRequest
from worker.services import Services
from worker.stack.paths import Written, is_too_wide
from worker.store import keys
from worker.store.chains import merge_of

MAX_ENTRIES_SEARCHED = 20_000

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/")
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz)\Z")
_PATH_IN_TEXT = re.compile(r"(?:^-\w|(?<![\w./*?)}:-]))(/[^\s,;:'\"<>|&(){}`]+)")

_Entry = dict[str, msgspec.Raw]


@dataclass(frozen=True)
class TaskPaths:
    found: tuple[Path, ...] = ()
    """Files and folders that exist here, and the symlinks in those folders."""
    missing: tuple[str, ...] = ()
    """Input files that are named as local ones, and are neither here nor in the sandbox."""
    lacks_cmssw: bool = False
    inputs: tuple[Path, ...] = ()
    """Of `found`: the input files."""
    named: tuple[Path, ...] = ()
    """Of `found`: what the program's arguments name."""


def with_cmssw(paths: TaskPaths, places: Iterable[str]) -> TaskPaths:
    """Add the CMS software area. A place with a variable is skipped, since jobs lack our environment."""
    setup = next((Path(place) for place in places if "$" not in place and os.path.isfile(place)), None)
    if setup is None:
        return dataclasses.replace(paths, lacks_cmssw=True)
    return dataclasses.replace(paths, found=(*paths.found, setup.parent))


def with_written(paths: TaskPaths, folder: OutputFolder) -> TaskPaths:
    return dataclasses.replace(paths, found=(*paths.found, Written(folder.path)))


def with_local_paths(
    request: TaskRequest, folder: Path, artifacts: Artifacts, *, anchor: bool
) -> tuple[TaskRequest, TaskPaths]:
    """With `anchor`, input files that are named relative to `folder` get their full names.

    If several names lead to one local file, the first replaces the others, so that it is selected once.
    """
    first_names: dict[tuple[int, int], str] = {}
    found: list[Path] = []
    missing: list[str] = []
    packed = cache(lambda: _sandbox_names(request, artifacts))

    @cache
    def locate(name: str) -> str:
        prefix = FILE_PREFIX.match(name)
        plain = os.path.expanduser(name[prefix.end() :] if prefix else name)
        relative = not os.path.isabs(plain)
        if (not prefix and _URL.match(name)) or (relative and os.path.normpath(plain) in packed()):
            return name
        if not os.path.exists(path := folder.absolute() / plain):
            elsewhere = name.startswith("/store/") or (relative and any(map(_ARCHIVE.search, packed())))
            missing.extend([] if elsewhere else [name])
            return name
        if ".." in path.parts:  # jobs may not see the folder that it leaves
            path = Path(os.path.realpath(path.parent), path.name)
        found.append(path)
        if anchor and not name.endswith(str(path)):
            name = f"{'file:' if prefix else ''}{path}"
        status = path.stat()
        return first_names.setdefault((status.st_dev, status.st_ino), name)

    data = request.data
    if not data.dataset or data.catalog:
        catalog = data.catalog and _with_names(data.catalog, artifacts, locate)
        data = replace(data, user_files=tuple(map(locate, data.user_files)), catalog=catalog)
    found += [path for job in request.jobs for name in job.files for path in _paths_in(name)]
    named = dict.fromkeys(path for text in dict.fromkeys(_texts(request)) for path in _paths_in(text))
    unique = dict.fromkeys((*found, *named))
    symlinks = [symlink for path in unique if os.path.isdir(path) for symlink in _symlinks_in(path)]
    paths = TaskPaths((*unique, *symlinks), tuple(missing), inputs=tuple(found), named=tuple(named))
    return replace(request, data=data), paths


def _sandbox_names(request: TaskRequest, artifacts: Artifacts) -> set[str]:
    if not request.sandbox:
        return set()
    with artifacts.open(request.sandbox) as packed, tarfile.open(fileobj=packed) as sandbox:
        return set(map(os.path.normpath, sandbox.getnames()))


def _with_names(catalog: str, artifacts: Artifacts, rename: Callable[[str], str]) -> str:
    """Rename the files in a catalogue. A malformed one is left unchanged, and its plugin reports it."""
    changed = False
    with suppress(ValueError, KeyError, RecursionError):
        content = artifacts.get(catalog).removeprefix(codecs.BOM_UTF8)
        listed = msgspec.json.decode(content, type=list[msgspec.Raw] | _Entry)
        entries = (
            listed
            if isinstance(listed, list)
            else msgspec.json.decode(listed["files"], type=list[msgspec.Raw])
        )
        for index, text in enumerate(entries):
            entry = msgspec.json.decode(text, type=_Entry)
            for key in (key for key in entry if key.lower() in ("lfn", "parents")):
                old = msgspec.json.decode(entry[key], type=str | list[str])
                new = [rename(name) for name in old] if isinstance(old, list) else old and rename(old)
                if new != old:
                    if len(json.loads(bytes(text), object_pairs_hook=list)) > len(entry):  # a key is repeated
                        return catalog
                    entry[key], changed = msgspec.Raw(msgspec.json.encode(new)), True
                    entries[index] = msgspec.Raw(msgspec.json.encode(entry))
        if changed:
            return artifacts.put(msgspec.json.encode(entries))
    return catalog


def _texts(request: TaskRequest) -> Iterator[str]:
    """Yield the words in which an absolute path may stand."""
    yield from request.payload.script_args
    for job in request.jobs:
        if job.command:
            yield from (job.command.executable, job.command.arguments, *job.command.environment.values())
            with suppress(ValueError):
                yield from shlex.split(job.command.arguments) if "/" in job.command.arguments else ()


def _paths_in(text: str) -> Iterator[Path]:
    """Most text that looks like a path is something else, so only what exists counts."""
    if "/" not in text or "\0" in text:
        return
    text = FILE_PREFIX.sub("", text)
    value = text.partition("=")[2]
    listed = [] if "://" in text else re.split("[,:]", value or text)
    for name in dict.fromkeys([text, value, *listed, *_PATH_IN_TEXT.findall(text)]):
        # A pattern such as /*/*/NANOAOD is a dataset's, and would search the whole machine.
        if re.match(r"/+[^/*?\[]+(/|\Z)", name):
            matches = [name] if os.path.exists(name) else sorted(glob.glob(name))
            yield from (Path("/", match.lstrip("/")) for match in matches if os.path.exists(match))


def _symlinks_in(folder: Path) -> Iterator[Path]:
    if is_too_wide(Path(os.path.realpath(folder))):
        return
    entries = (Path(at, name) for at, folders, files in os.walk(folder) for name in folders + files)
    for path in islice(entries, MAX_ENTRIES_SEARCHED):
        if os.path.islink(path) and os.path.exists(path):
            yield path


def unfinished_tasks(services: Services) -> list[str]:
    names: Any = services.redis.zdiff([keys.ALL, keys.ENDED])
    return [name.decode() for name in names]


def inputs_of(services: Services, names: list[str]) -> list[Path]:
    """Return the local files that `run` showed to the jobs of these tasks.

    Only the caller's own tasks from the command line count. No other task may choose what jobs can read.
    """
    found: list[Path] = []
    for name in names:
        with only_this_task(services, name, "The task's input files cannot be shown to its jobs"):
            request = services.store.request(name)
            if (request.origin, request.user.name) != (LOCAL, getpass.getuser()):
                continue
            paths = with_local_paths(request, Path(), services.artifacts.of(name), anchor=False)[1]
            if request.payload.release:
                paths = with_cmssw(paths, services.settings.stageout.cms_setup)
            if folder := request.output.folder:
                paths = with_written(paths, folder)
                if request.merge or merge_of(services.store, services.store.require(name)):
                    paths = with_written(paths, merge_folder(folder))
            found += [*paths.found, *input_folders(services, request)]
    return found


def input_folders(services: Services, request: TaskRequest) -> list[Path]:
    """Return the folders with the outputs that a chained task reads, if its input task is the user's own."""
    first = services.store.get(request.data.input_task) if request.data.input_task else None
    if not first or (first.origin, first.user) != (LOCAL, request.user.name):
        return []
    folder = services.store.request(first.name).output.folder
    return [Path(folder.path), *[Path(merge_folder(folder).path)] * bool(first.merged_as)] if folder else []
