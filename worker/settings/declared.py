"""Finds the settings that plugins declare."""

from contextlib import suppress
from importlib.metadata import distribution, entry_points
from typing import TypeVar, cast

import msgspec

from worker.settings.base import Section

GROUP = "taskworker.settings"
S = TypeVar("S", bound=Section)


def with_shipped_tables(core: type[S]) -> type[S]:
    """Add a field to Settings for each plugin that we ship, so that its table is at the top level.

    The field makes every command check the table's keys. Code reads it with `settings.of`. Only our own entry
    points are loaded, because every command waits for this.
    """
    points = distribution("crab-taskworker").entry_points.select(group=GROUP)
    fields = [(point.name, kind := point.load(), kind()) for point in points]
    namespace = {"__doc__": core.__doc__}
    whole = msgspec.defstruct(
        core.__name__, fields, bases=(core,), module=core.__module__, namespace=namespace
    )
    return cast(type[S], whole)


def declared_table(name: str) -> object:
    """Return the class of `[plugins.<name>]`, if an installed plugin declares one that can be loaded."""
    for point in entry_points(group=GROUP):
        if point.name.lower() == name:
            with suppress(Exception):  # a worker reports it when it checks its plugins
                return point.load()
    return None
