"""Finds actions and plugins, ours too, through entry points."""

import difflib
import inspect
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Generic, TypeVar

from worker.contracts.actions import Action, RecurringAction
from worker.contracts.credentials import Credentials
from worker.contracts.data import DataCatalog
from worker.contracts.formats import TaskFormat
from worker.contracts.frontend import FrontEnd
from worker.contracts.picking import ScheddPicker
from worker.contracts.sites import SiteCatalog
from worker.contracts.splitting import SplittingAlgorithm
from worker.errors import SettingsError

T = TypeVar("T", covariant=True)


@cache
def _installed() -> EntryPoints:
    points = entry_points()
    return EntryPoints(p for group in points.groups for p in points.select(group=group))


@dataclass(frozen=True)
class Kind(Generic[T]):
    """An entry-point group, and the class that its members derive from."""

    group: str
    base: type

    def entries(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        for point in _installed().select(group=self.group):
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
        if not inspect.isclass(loaded) or not issubclass(loaded, self.base) or inspect.isabstract(loaded):
            raise SettingsError(f"{name!r} in {self.group} is not a complete {self.base.__name__}.")
        return loaded


ACTIONS: Kind[Action] = Kind("taskworker.actions", Action)
RECURRING: Kind[RecurringAction] = Kind("taskworker.recurring", RecurringAction)
PICKERS: Kind[ScheddPicker] = Kind("taskworker.pickers", ScheddPicker)
SPLITTERS: Kind[SplittingAlgorithm] = Kind("taskworker.splitters", SplittingAlgorithm)
DATA_CATALOGS: Kind[DataCatalog] = Kind("taskworker.data_catalogs", DataCatalog)
SITE_CATALOGS: Kind[SiteCatalog] = Kind("taskworker.site_catalogs", SiteCatalog)
CREDENTIALS: Kind[Credentials] = Kind("taskworker.credentials", Credentials)
FORMATS: Kind[TaskFormat] = Kind("taskworker.formats", TaskFormat)
FRONTENDS: Kind[FrontEnd] = Kind("taskworker.frontends", FrontEnd)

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
)
