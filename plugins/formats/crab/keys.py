"""Reads and checks a task file's keys. Like CRAB, it accepts retired names and numbers in quotes."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from plugins.formats.crab.inputs import Folders
from plugins.formats.crab.schema import RENAMED, CrabFile
from plugins.formats.crab.user_files import with_named_files
from worker.api import Mistakes, Refuse, convert, fields_of, file_lists, quoted

_NUMBER = re.compile(r"\s*[+-]?[0-9]{1,18}(\.[0-9]*)?\s*")
_THOUSANDS = re.compile(r"\s*[1-9][0-9]{0,2}\.[0-9]{3}\s*")
_NEED_UNITS = ("filebased", "lumibased", "eventawarelumibased", "eventbased")
_PATHS = ("data.lumimask", "data.catalog", "jobtype.scriptexe", "jobtype.psetname", "jobtype.inputfiles")
_KINDS = {section: fields_of(kind) for section, kind in fields_of(CrabFile).items()}
_FULL_NAMES = {key.lower(): f"{section}.{key}" for section, kinds in _KINDS.items() for key in kinds}
_OLD_NAMES = {old.lower(): new for old, new in RENAMED.items()}

NARROWING = ("userInputFiles", "inputBlocks", "lumiMask", "runRange", "totalUnits")
NEVER_BLANK = ("userInputFiles", "inputBlocks", "totalUnits")
"""For these keys "" is an error. For lumiMask and runRange it means unset, as in CRAB users' scripts."""
_NAMING = ("inputDataset", "secondaryInputDataset", "catalog", "inputTask")


def read_keys(table: object, folders: Folders, mistakes: Mistakes) -> tuple[CrabFile, list[str]]:
    """Return the valid keys, and warnings. Each invalid key is left out and added to `mistakes`."""
    if not isinstance(table, dict):
        raise Refuse("Expected a table of sections, such as General and JobType.")
    sections = {name.lower(): name for name in _KINDS}
    good: dict[str, Any] = {}
    warnings: list[str] = []
    for typed, entries in table.items():
        section: str = sections.get(typed.lower(), str(typed))
        if section in good:
            mistakes.add(f"{section} is given twice, in different letter case.")
        elif not _KINDS.get(section) or not isinstance(entries, dict):
            with mistakes.noted():
                convert({section: entries}, CrabFile)
                good[section] = entries
        else:
            good[section] = {}
            warnings += _read_section(section, entries, good[section], mistakes)
    config = convert(good, CrabFile)
    _check(config, mistakes)
    with mistakes.noted():
        config = with_named_files(config, folders, is_text=_gives_files_as_text(table))
    return config, [*warnings, *_ignored_keys(config)]


def _gives_files_as_text(table: dict[str, Any]) -> bool:
    return any(
        current_name(section, key) == "data.userinputfiles" and isinstance(value, str)
        for section, entries in table.items()
        if isinstance(entries, dict)
        for key, value in entries.items()
    )


def with_keys(table: dict[str, Any], values: Mapping[str, object]) -> dict[str, Any]:
    """Return a file's sections with these values, by "Section.key". Each replaces its key in any spelling."""
    table = dict(table)
    for name, value in values.items():
        typed, key = name.split(".", 1)
        section = next((own for own in table if own.lower() == typed.lower()), typed)
        if isinstance(entries := table.get(section, {}), dict):
            meant = current_name(section, key)
            others = {own: item for own, item in entries.items() if current_name(section, own) != meant}
            table[section] = {**others, key: value}
    return table


def with_overrides(table: dict[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """As `with_keys`, for values from the command line, which may be text that has yet to be parsed."""
    return with_keys(table, {name: _override(name, value) for name, value in overrides.items()})


def _override(name: str, value: object) -> object:
    section, dot, key = name.partition(".")
    if not dot:
        full = _FULL_NAMES.get(name.lower(), f"Section.{name}")
        raise Refuse(f"{name} lacks its section. Write {full}=VALUE.")
    if isinstance(value, str) and name.lower() == "data.userinputfile":
        return _from_here(value)
    meant = current_name(section, key)
    value = _parse_override(value, meant) if isinstance(value, str) else value
    return _from_here(value) if meant in _PATHS else value


def _from_here(value: object) -> object:
    """Make a path from the command line absolute, so that a file beside the task file cannot replace it."""
    if isinstance(value, list):
        return [_from_here(item) for item in value]
    return str(Path(value).absolute()) if isinstance(value, str) and os.path.exists(value) else value


def current_name(section: str, key: str) -> str:
    """Return `section.key` in lower case, with a retired key name replaced by the current one."""
    return f"{section}.{_OLD_NAMES.get(f'{section}.{key}'.lower(), key)}".lower()


def _parse_override(text: str, name: str) -> object:
    """Convert an override as CRAB does: a text key takes it as it is, any other as a Python literal."""
    kinds = {f"{section}.{key}".lower(): kind for section in _KINDS for key, kind in _KINDS[section].items()}
    kind = kinds.get(name)
    for key in (key for key in NARROWING if name == f"data.{key.lower()}"):
        if text == "None":
            return None
        check_selection(key, text, f"Data.{key}")  # An unset shell variable gives an empty value.
    if kind is not None and _takes(kind, text):
        return text
    takes_a_list = kind is not None and _takes(kind, [])
    for read in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
            if not takes_a_list or isinstance(value, list):
                return value
    return [item for item in text.split(",") if item] if takes_a_list else text


def _read_section(
    section: str, entries: dict[str, Any], good: dict[str, Any], mistakes: Mistakes
) -> Iterator[str]:
    kinds = _KINDS[section]
    spelling = {name.lower(): name for name in kinds}
    for typed, value in entries.items():
        key = spelling.get(typed.lower(), typed)
        if new := _OLD_NAMES.get(f"{section}.{typed}".lower()):
            key = new
            yield f"{section}.{typed} is read as {section}.{key}, its current name."
        if key in kinds and (value is None or (value == "" and key not in NEVER_BLANK)):
            continue
        with mistakes.noted(about=key):
            if key in good:
                raise Refuse(f"{section}.{key} is given twice, in different spellings.")
            if key not in kinds and (elsewhere := _FULL_NAMES.get(key.lower())):
                raise Refuse(f"Unknown key {section}.{key}. Did you mean {elsewhere}?")
            check_selection(key, value, f"{section}.{key}")
            if key in ("userInputFiles", "excludeFiles") and isinstance(value, str):
                value = [value]
            if (meant := _as_key_type(f"{section}.{key}", value, kinds.get(key))) is not value:
                check_selection(key, value := meant, f"{section}.{key}")
            convert({section: {key: value}}, CrabFile)
            good[key] = value


def _as_key_type(name: str, value: Any, kind: Any) -> Any:
    """Convert a value to its key's type where CRAB would accept it, such as 1 for True or "5" for 5."""
    if kind is None:
        return value
    if isinstance(value, dict) and (inner := fields_of(kind)):
        return {key: _as_key_type(f"{name}.{key}", item, inner.get(key)) for key, item in value.items()}
    if _takes(kind, value):
        return value
    if _takes(kind, True):
        if isinstance(value, str) and value.strip().lower() in ("false", "f", "no", "0"):
            raise Refuse(
                f"{name} is the text {quoted(value)}, which CRAB takes for true. Leave out the quotes."
            )
        if isinstance(value, int) or (isinstance(value, str) and value.strip().lower() in ("true", "t", "1")):
            return bool(value)
    elif isinstance(value, str) and _NUMBER.fullmatch(value) and _takes(kind, 1):
        if _THOUSANDS.fullmatch(value):
            raise Refuse(f"{name} is {quoted(value)}. Write it without a separator of thousands or decimals.")
        return float(value) if "." in value else int(value)
    elif type(value) is int and _takes(kind, ""):
        return str(value)
    return value


def _takes(kind: Any, value: object) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def _check(config: CrabFile, mistakes: Mistakes) -> None:
    job, data, site = config.job_type, config.data, config.site
    if job.externalPluginFile:
        mistakes.add(
            "JobType.externalPluginFile extends CRAB's own client, which is not in use here. "
            "Use JobType.pluginName, or submit this file with `crab submit`."
        )
    elif not (job.scriptExe or job.psetName or job.cmsswRelease):
        mistakes.add("JobType.scriptExe is missing: name it, or JobType.psetName, for each job to run.")
    if data.unitsPerJob is None and data.splitting.lower() in _NEED_UNITS:
        mistakes.add(f"{data.splitting} splitting needs Data.unitsPerJob.")
    if data.inputTask:
        _check_input_task(config, mistakes)
    elif data.inputTaskOutputs:
        mistakes.add("Data.inputTaskOutputs needs Data.inputTask.")
    if site.acceleratorParams and not site.requireAccelerator:
        mistakes.add("Site.acceleratorParams needs Site.requireAccelerator = true.")


def _check_input_task(config: CrabFile, mistakes: Mistakes) -> None:
    data = config.data
    for key in (
        "inputDataset",
        "secondaryInputDataset",
        "inputBlocks",
        "userInputFiles",
        "catalog",
        "useParent",
    ):
        if getattr(data, key):
            mistakes.add(f"Data.{key} does not go with Data.inputTask. Remove one of them.")
    if data.splitting.strip().lower() == "automatic":
        mistakes.add('Data.inputTask needs another Data.splitting than Automatic, such as "FileBased".')
    if any(Path(name).name == "task_inputs" for name in config.job_type.inputFiles):
        mistakes.add("JobType.inputFiles names task_inputs, where a job finds the outputs of Data.inputTask.")


def _ignored_keys(config: CrabFile) -> Iterator[str]:
    general, job = config.general, config.job_type
    if config.data.splitting.lower() == "automatic" and job.maxJobRuntimeMin is not None:
        yield "JobType.maxJobRuntimeMin is ignored: Automatic splitting goes by Data.unitsPerJob."
    if general.instance != "prod" or general.restHost or general.dbInstance:
        yield "General.instance, restHost and dbInstance are ignored: the task goes to this TaskWorker."
    if not job.psetName:
        for key in ("pyCfgParams", "sendExternalFolder", "sendVenvFolder"):
            if getattr(job, key):
                yield f"JobType.{key} is ignored, because there is no JobType.psetName."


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
        return all(isinstance(item, str) and not file_lists.name_in(item) for item in value)
    return not value.replace(",", "").strip() if isinstance(value, str) else not value


def _check_total(units: float, name: str) -> None:
    if units == 1 and isinstance(units, float):
        raise Refuse(f"{name} is 1.0. Write 1 for one unit, or -1 for everything.")
    if not (units in (0, -1) or 0 < units < 1 or (units >= 1 and units % 1 == 0)):
        raise Refuse(f"{name} must be a count, a fraction below 1, or -1 for everything, not {units}.")
