"""Turns the folders, patterns and lists in Data.userInputFiles and excludeFiles into the names of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from plugins.formats.crab.inputs import Folders
from plugins.formats.crab.schema import CrabFile
from worker.api import MAX_VALUES, Refuse, file_lists, file_names, quoted, replace, some_of

_URL = re.compile(r"(?!file:)[A-Za-z][A-Za-z0-9+.-]*://")


def with_named_files(config: CrabFile, folders: Folders, *, is_text: bool) -> CrabFile:
    """With `is_text`, userInputFiles was given as one text. Any file of that name is then a list."""
    data, inputs = config.data, _InputFiles(config, folders)
    names = inputs.of(data.userInputFiles, None)
    if is_text and data.userInputFiles:
        path = folders.find(os.path.expanduser(text := data.userInputFiles[0]))
        if text.endswith(".root") and not (_is_a_pattern(text) or "\n" in text):
            raise Refuse(f"Data.userInputFiles: Expected a list, got text. Write [{quoted(text, 200)}].")
        if os.path.isfile(path) or not (os.path.isdir(path) or _is_a_pattern(text) or "\n" in text):
            names = inputs.in_list(path)
    files = tuple(islice(names, MAX_VALUES + 1))
    if len(files) > MAX_VALUES:
        raise Refuse(f"Data.userInputFiles is over the limit of {MAX_VALUES} files.")
    excluded = file_lists.exclusions(data.excludeFiles, folders.find, "Data.excludeFiles")
    return replace(config, data=replace(data, userInputFiles=files, excludeFiles=excluded))


class _InputFiles:
    def __init__(self, config: CrabFile, folders: Folders) -> None:
        self._config, self._folders = config, folders

    def of(self, items: Iterable[str], listed_in: Path | None) -> Iterator[str]:
        place = f"Data.userInputFiles {listed_in}, line" if listed_in else "Data.userInputFiles, item"
        for number, item in enumerate(map(file_lists.name_in, items), 1):
            if not item:
                continue
            if not listed_in and (path := file_lists.list_named(item, self._folders.find)):
                yield from self.in_list(path)
            else:
                yield from self._names(item, f"{place} {number}: {quoted(item, 200)}", listed_in)

    def in_list(self, path: Path) -> Iterator[str]:
        lines = file_lists.lines_of(path, "Data.userInputFiles")
        if not any(map(file_lists.name_in, lines)):
            raise Refuse(f"Data.userInputFiles {path} is empty, so it selects nothing.", "no_jobs")
        yield from self.of(lines, path)

    def _names(self, item: str, what: str, listed_in: Path | None) -> list[str]:
        fault = file_names.fault_of(item, may_exist=False)
        prefix = file_names.FILE_PREFIX.match(item)
        name = item[prefix.end() :] if prefix else item
        if name and item.isprintable() and not _URL.match(item):
            name = os.path.expanduser(name)
            if found := self._on_this_machine(name, what, listed_in):
                if found != [name]:
                    return ["file:" * bool(prefix) + file for file in found]
                fault = file_names.fault_of(item)
            elif fault in (None, file_names.PATTERN) and _is_a_pattern(name):
                raise Refuse(f"{what} matches no file on this machine.", "no_jobs")
        if fault:
            raise Refuse(f"{what} {fault}.")
        return [item]

    def _on_this_machine(self, name: str, what: str, listed_in: Path | None) -> list[str]:
        """Return the full names of a folder's or a pattern's files. A file's name stays as it is."""
        is_absolute = os.path.isabs(name)
        if not is_absolute and any(os.path.isfile(folder / name) for folder in self._folders_of_sent):
            return [name]
        places = (*self._folders.places, *([listed_in.parent] if listed_in else []))
        for place in places[:1] if is_absolute else places:
            if os.path.isdir(path := os.path.join(place, name)):
                return _files_in([Path(path).absolute()], what)
            if os.path.lexists(path):
                return [name if place in self._folders.places else str(Path(path).absolute())]
            if _is_a_pattern(name) and (matches := _matches(place.absolute(), name, what)):
                return _files_in(matches, what)
        return []

    @cached_property
    def _folders_of_sent(self) -> set[Path]:
        patterns = self._config.job_type.inputFiles
        return {path.parent for pattern in patterns for path in self._folders.matches(pattern)}


def _matches(folder: Path, pattern: str, what: str) -> list[Path]:
    """`glob` passes over a folder that it cannot read, so each folder on its way is checked first."""

    def found(pattern: str) -> list[Path]:
        names = list(islice(glob.iglob(pattern, root_dir=folder, recursive=True), MAX_VALUES + 1))
        if len(names) > MAX_VALUES:
            raise Refuse(f"{what} is over the limit of {MAX_VALUES} files.")
        return [folder / name for name in names]

    whole = Path(pattern, "*") if pattern.endswith("**") else Path(pattern)
    for step in (whole, *whole.parents):
        needed = os.R_OK | os.X_OK if _is_a_pattern(step.name) else os.X_OK
        for path in found(f"{step.parent}/"):
            if not os.access(path, needed):
                raise Refuse(f"{what} leads into {path}, which you may not read.")
    return [path for path in found(pattern) if not (whole.parent.name == "**" and path.is_dir())]


def _is_a_pattern(name: str) -> bool:
    return glob.escape(name) != name


def _files_in(paths: list[Path], what: str) -> list[str]:
    """Replace each folder by the files in it and below it, without hidden ones.

    A log or an older copy beside the data must not become input, so the files must all be alike.
    """
    folders = set(filter(Path.is_dir, paths))
    files = {*paths} - folders
    files |= {file for folder in folders for file in _matches(folder, "**/*", what)}
    if not files:
        raise Refuse(f"{what} has no files.", "no_jobs")
    kinds = {(len(file.parts), file.suffix.lower().strip("0123456789.")): str(file) for file in sorted(files)}
    if folders and len(kinds) > 1:
        raise Refuse(
            f"{what} has files with different endings or at different depths, such as "
            f"{some_of(list(kinds.values()), 3)}. Choose with a pattern: FOLDER/*.root takes those in the "
            "folder itself, and FOLDER/**/*.root those in its subfolders too."
        )
    return sorted(map(str, files))
