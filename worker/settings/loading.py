"""Reads the settings. Variables override the file, and the file what a local stack or the pool brings."""

import fcntl
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from worker.errors import Refuse, SettingsError
from worker.reading import MAX_DEPTH, check_json, check_toml, convert, fields_of, match_keys, read_text
from worker.settings import Settings
from worker.settings.existing_pool import DEFAULTS, last_pool
from worker.settings.whole import declared_table

PREFIX = "TASKWORKER_"
CONFIG_VARIABLE = "TASKWORKER_CONFIG"
POOL_VARIABLE = "TASKWORKER_POOL"
STACK_FILE = "stack.json"

Table = dict[str, Any]


def load_settings(environment: Mapping[str, str] = os.environ, *, with_stack: bool = True) -> Settings:
    try:
        in_file = _from_file(environment.get(CONFIG_VARIABLE))
        named = merge(in_file, _from_variables(environment, in_file))
        settings = convert(named, Settings)
        if "pool" not in named and not settings.redis_url:
            named["pool"] = last_pool(settings.whole_home)
        if named.get("pool") == "existing":
            named = merge(DEFAULTS, named)
            settings = convert(named, Settings)
        if with_stack and (provided := running_stack(settings.home_path)):
            return convert(merge(provided, named), Settings)
    except Refuse as error:
        raise SettingsError(f"Settings: {error}") from None
    return settings


def other_pool() -> str | None:
    """Return the pool that commands do not use, if the settings name none and the home has had both."""
    settings = load_settings(with_stack=False)
    is_named = os.environ.get(POOL_VARIABLE) or "pool" in _from_file(os.environ.get(CONFIG_VARIABLE))
    other = replace(settings, pool="private" if settings.uses_existing_pool else "existing")
    return (
        other.pool if not (is_named or settings.redis_url) and (other.home_path / "redis").exists() else None
    )


def with_settings(environment: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Return the environment for a process that is to load exactly these settings."""
    return {name: text for name, text in environment.items() if not name.startswith(PREFIX)} | {
        PREFIX + key.upper(): value if isinstance(value, str) else json.dumps(value)
        for key, value in msgspec.to_builtins(settings).items()
        if value is not None
    }


def running_stack(home: Path) -> Table | None:
    """Return the settings of the local stack, if one runs. A running stack keeps their file locked."""
    try:
        with (home / STACK_FILE).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                provided: Table = json.load(file)["settings"]
                return provided
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


def merge(base: Table, above: Table) -> Table:
    merged = dict(base)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged


def _from_file(name: str | None) -> Table:
    if not name:
        return {}
    text = read_text(Path(name), "The file", 10)
    check_toml(text, name)
    try:
        table = match_keys(tomllib.loads(text), Settings)
    except tomllib.TOMLDecodeError as error:
        raise Refuse(f"{name} is not valid TOML: {error}.") from None
    assert isinstance(table, dict)
    return table


def _from_variables(environment: Mapping[str, str], in_file: Table) -> Table:
    """TASKWORKER_LIMITS__MAX_JOBS=50 sets limits.max_jobs. Values other than text are JSON."""
    table: Table = {}
    for variable, text in environment.items():
        if not variable.startswith(PREFIX) or variable == CONFIG_VARIABLE or not text:
            continue
        path = variable.removeprefix(PREFIX).lower().split("__")
        if len(path) > MAX_DEPTH:
            raise Refuse(f"The name {variable[:60]}... is over the limit of {MAX_DEPTH} parts.")
        kind = _kind_at(path)
        value: Any = text
        if kind is not None and not _is_text(kind):
            check_json(text, variable)
            try:
                value = json.loads(text)
            except ValueError:
                raise Refuse(f"{variable} must be JSON, such as 5, true or [30, 60].") from None
        for part in reversed(_spelt_as_in(in_file, path) if path[0] == "plugins" else path):
            value = {part: value}
        table = merge(table, value)
    return table


def _spelt_as_in(table: object, path: list[str]) -> list[str]:
    """A third party's keys keep the file's letter case. A variable must use the same, to override them."""
    if not (path and isinstance(table, dict)):
        return path
    key = next((key for key in table if key.lower() == path[0]), path[0])
    return [key, *_spelt_as_in(table.get(key), path[1:])]


def _kind_at(path: list[str]) -> Any:
    kind: Any = Settings
    if path[0] == "plugins" and len(path) > 2:
        kind, path = declared_table(path[1]), path[2:]
    for part in path:
        kind = {name.lower(): inner for name, inner in fields_of(kind).items()}.get(part)
    return kind


def _is_text(kind: Any) -> bool:
    described = msgspec.inspect.type_info(kind)
    options = described.types if isinstance(described, msgspec.inspect.UnionType) else (described,)
    texts = (msgspec.inspect.StrType, msgspec.inspect.EnumType, msgspec.inspect.LiteralType)
    return all(isinstance(option, (*texts, msgspec.inspect.NoneType)) for option in options)
