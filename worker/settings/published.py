"""The settings that decide whether a task is accepted. Commands use the workers' values, not their own."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from worker.reading import fields_of
from worker.settings import Settings
from worker.settings.base import PluginSettings, Section
from worker.settings.core import LimitSettings

S = TypeVar("S", bound=Section)
Table = dict[str, Any]

# Nothing here may hold a secret.
_WHOLE = ("contact", "collector", "limits", "access", "extra_jdl", "sites", "stageout")
_IN_PART = {
    "chains": ("submit", "before", "after"),
    "engine": ("grace_s", "keep_days", "recurring_time_limit_s"),
    "jobs": ("max_disk_kb",),
    "monitoring": ("silence_s",),
    "schedds": (
        *("weights", "other_collectors", "max_dags", "rest_after", "rest_s"),
        *("collector_refresh_s", "collector_copy_s"),
    ),
}
_ROOM_TO_SPARE = 10
"""While the workers' limits are unknown, a command reads up to this many times the default ones."""


class _NotKnown(LimitSettings, frozen=True):
    """Stands in while no worker has published its limits. It only limits how much a command reads."""


def published(settings: Settings) -> Table:
    table = {name: getattr(settings, name) for name in _WHOLE}
    for name, keys in (*_IN_PART.items(), *_of_plugins(settings)):
        table[name] = {key: getattr(getattr(settings, name), key) for key in keys}
    return table


def _of_plugins(settings: Settings) -> Iterator[tuple[str, Iterable[str]]]:
    for name in settings.__struct_fields__:
        if isinstance(table := getattr(settings, name), PluginSettings) and table.published:
            yield name, table.published


def adopted(own: S, table: Table) -> S:
    """Return `own` with the published values. Keys of a later release are ignored. Raises ValueError."""
    changes = {}
    for key, kind in fields_of(type(own)).items():
        if key in table and isinstance(inner := getattr(own, key), Section) and isinstance(table[key], dict):
            changes[key] = adopted(inner, table[key])
        elif key in table:
            changes[key] = msgspec.convert(table[key], kind)
    return replace(own, **changes)


def undecided(own: Settings) -> Settings:
    """Return settings with which a command only reads a task, and leaves all checks to a worker."""
    usual = LimitSettings()
    room = dict.fromkeys(("max_sandbox_mb", "max_unpacked_mb", "max_sandbox_files"), _ROOM_TO_SPARE)
    bounds = {
        key: max(getattr(own.limits, key), getattr(usual, key) * times)
        for key, times in (room | {"max_jobs": 1, "max_task_file_mb": 1}).items()
    }
    return replace(own, limits=_NotKnown(**bounds))


def are_unknown(limits: LimitSettings) -> bool:
    return isinstance(limits, _NotKnown)


def is_undecided(settings: Settings) -> bool:
    """Whether the workers' limits and lists are unknown here. If so, a format must not apply any."""
    return are_unknown(settings.limits)
