"""Checks the keys that select a task's input, so that an empty value cannot select all of it by accident."""

import os
from pathlib import Path

from plugins.formats.crab.inputs import Folders
from plugins.formats.crab.request import name_in
from plugins.formats.crab_schema import CrabFile
from worker.api import Refuse, file_names, quoted

NARROWING = ("userInputFiles", "inputBlocks", "lumiMask", "runRange", "totalUnits")
NEVER_BLANK = ("userInputFiles", "inputBlocks", "totalUnits")
"""For these keys "" is an error. For lumiMask and runRange it means unset, as in CRAB users' scripts."""
_NAMING = ("inputDataset", "secondaryInputDataset", "catalog")


def check_selection(key: str, value: object, name: str) -> None:
    """Refuse an empty or ambiguous value of `key`. The message calls the key `name`.

    An empty value usually comes from a failed query, and must not select the whole input.
    """
    if key in NARROWING and _is_empty(value) and not (key == "totalUnits" and value == 0):
        raise Refuse(
            f"{name} is empty, so it selects nothing. To select without it, remove it or set it to None.",
            "no_jobs",
        )
    if key in _NAMING and isinstance(value, str) and not value.strip():
        raise Refuse(f"{name} is blank. Give a name, or remove the key.")
    if key == "totalUnits" and isinstance(value, int | float):
        _check_total(value, name)


def _is_empty(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) and not name_in(item) for item in value)
    return not value.replace(",", "").strip() if isinstance(value, str) else not value


def _check_total(units: float, name: str) -> None:
    if units == 1 and isinstance(units, float):
        raise Refuse(f"{name} is 1.0. Write 1 for one unit, or -1 for everything.")
    if not (units in (0, -1) or 0 < units < 1 or (units >= 1 and units % 1 == 0)):
        raise Refuse(f"{name} must be a count, a fraction below 1, or -1 for everything, not {units}.")


def check_file_names(config: CrabFile, folders: Folders, where: str) -> None:
    """Refuse the first item of userInputFiles that is not one file's name. `where` begins the message."""
    sent: list[Path] | None = None
    for number, name in enumerate(map(name_in, config.data.userInputFiles), 1):
        if not name or not (fault := file_names.fault_of(name, may_exist=False)):
            continue
        if sent is None:
            sent = [path for pattern in config.job_type.inputFiles for path in folders.matches(pattern)]
        path = os.path.expanduser(file_names.FILE_PREFIX.sub("", name, count=1))
        places = [folders.find(path), *(file.parent / path for file in sent)]
        if file_names.fault_of(name) or not (path and any(map(os.path.exists, places))):
            raise Refuse(f"{where} {number}: {quoted(name, 200)} {fault}.")
