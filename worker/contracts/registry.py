"""Finds actions and plugins, ours too, through entry points."""

import difflib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from worker.contracts.actions import Action, RecurringAction
from worker.contracts.credentials import Credentials
from worker.contracts.data import DataCatalog
from worker.contracts.deliveries import Delivery
from worker.contracts.formats import TaskFormat
from worker.contracts.frontend import FrontEnd
from worker.contracts.hooks import JobShaper, Listener
from worker.contracts.picking import ScheddPicker
from worker.contracts.sites import SiteCatalog
from worker.contracts.splitting import SplittingAlgorithm
from worker.errors import SettingsError
from worker.settings.base import PluginSettings
from worker.settings.declared import GROUP as SETTINGS_GROUP

T = TypeVar("T", covariant=True)


@cache
def _installed() -> dict[str, list[EntryPoint]]:
    points = entry_points()
    return {group: list(points.select(group=group)) for group in points.groups}


@dataclass(frozen=True)
class Kind(Generic[T]):
    """An entry-point group, and the class that its members derive from."""

    group: str
    base: type

    def entries(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        for point in _installed().get(self.group, ()):
            first = found.setdefault(point.name, point)
            if first.value != point.value:
                raise SettingsError(
                    f"Two packages provide {point.name!r} in {self.group}: {first.value} and {point.value}."
                )
        return found

    def load(self, name: str) -> type[T]:
        entries = self.entries()
        if name not in entries:
            close = difflib.get_close_matches(name, entries, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Installed: {', '.join(sorted(entries))}."
            raise SettingsError(f"There is no {name!r} in {self.group}. {hint}")
        try:
            loaded: type[T] = entries[name].load()
        except Exception as error:
            raise SettingsError(f"{name!r} in {self.group} cannot be imported: {error}") from error
        if flaw := _flaw(loaded, self.base):
            raise SettingsError(f"{name!r} in {self.group} is not a complete {self.base.__name__}: {flaw}.")
        return loaded


def _flaw(loaded: object, base: type) -> str | None:
    if not inspect.isclass(loaded) or not issubclass(loaded, base):
        return "it does not derive from that class"
    if inspect.isabstract(loaded):
        return f"it lacks {', '.join(sorted(vars(loaded)['__abstractmethods__']))}"
    methods = [name for name, value in vars(base).items() if inspect.isfunction(value)]
    if awaited := [name for name in methods if inspect.iscoroutinefunction(getattr(loaded, name))]:
        return f"{awaited[0]} is async, and would never run"
    if base is JobShaper and all(getattr(loaded, name) is getattr(base, name) for name in methods):
        return f"it has none of {', '.join(methods)}"
    return None


def mistyped_groups() -> Iterator[str]:
    """Yield a message for each entry-point group that is nearly one of ours."""
    ours = [kind.group for kind in KINDS]
    for group in sorted(_installed().keys() - set(ours)):
        if close := difflib.get_close_matches(group.lower(), ours, n=1, cutoff=0.9):
            point = _installed()[group][0]
            yield f"The entry point {point.name!r} is in the group {group}. Did you mean {close[0]}?"


ACTIONS: Kind[Action] = Kind("taskworker.actions", Action)
RECURRING: Kind[RecurringAction] = Kind("taskworker.recurring", RecurringAction)
PICKERS: Kind[ScheddPicker] = Kind("taskworker.pickers", ScheddPicker)
SPLITTERS: Kind[SplittingAlgorithm] = Kind("taskworker.splitters", SplittingAlgorithm)
"""Likewise, the splitting algorithms."""
DATA_CATALOGS: Kind[DataCatalog] = Kind("taskworker.data_catalogs", DataCatalog)
"""Likewise, the data catalogues."""
SITE_CATALOGS: Kind[SiteCatalog] = Kind("taskworker.site_catalogs", SiteCatalog)
"""Likewise, the site catalogues."""
CREDENTIALS: Kind[Credentials] = Kind("taskworker.credentials", Credentials)
"""For `services.plugin(CREDENTIALS, name)`: the credentials plugins."""
FORMATS: Kind[TaskFormat] = Kind("taskworker.formats", TaskFormat)
FRONTENDS: Kind[FrontEnd] = Kind("taskworker.frontends", FrontEnd)
SHAPERS: Kind[JobShaper] = Kind("taskworker.shapers", JobShaper)
LISTENERS: Kind[Listener] = Kind("taskworker.listeners", Listener)
DELIVERIES: Kind[Delivery] = Kind("taskworker.deliveries", Delivery)
SETTINGS: Kind[PluginSettings] = Kind(SETTINGS_GROUP, PluginSettings)

KINDS: tuple[Kind[object], ...] = (
    ACTIONS,
    RECURRING,
    PICKERS,
    SPLITTERS,
    DATA_CATALOGS,
    SITE_CATALOGS,
    CREDENTIALS,
    FORMATS,
    FRONTENDS,
    SHAPERS,
    LISTENERS,
    DELIVERIES,
    SETTINGS,
)
