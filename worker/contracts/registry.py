"""The entry-point groups through which all actions and plugins are found, ours too."""

import difflib
from collections.abc import Iterator

from worker.contracts.actions import Action, RecurringAction
from worker.contracts.frontend import FrontEnd
from worker.contracts.hooks import Delivery, JobShaper, Listener
from worker.contracts.plugins import (
    Credentials,
    DataCatalog,
    ScheddPicker,
    SiteCatalog,
    SplittingAlgorithm,
    TaskFormat,
)
from worker.contracts.services import Kind, installed_entry_points
from worker.settings.base import PluginSettings
from worker.settings.whole import GROUP as SETTINGS_GROUP


def mistyped_groups() -> Iterator[str]:
    """Yield a message for each entry-point group whose name looks like a misspelling of one of ours."""
    ours = [kind.group for kind in KINDS]
    for group in sorted(installed_entry_points().keys() - set(ours)):
        if close := difflib.get_close_matches(group.lower(), ours, n=1, cutoff=0.9):
            point = installed_entry_points()[group][0]
            yield f"The entry point {point.name!r} is in the group {group}. Did you mean {close[0]}?"


ACTIONS: Kind[Action] = Kind("taskworker.actions", Action)
RECURRING: Kind[RecurringAction] = Kind("taskworker.recurring", RecurringAction)
PICKERS: Kind[ScheddPicker] = Kind("taskworker.pickers", ScheddPicker)
SPLITTERS: Kind[SplittingAlgorithm] = Kind("taskworker.splitters", SplittingAlgorithm)
"""For `services.plugin(SPLITTERS, name)`: the splitting algorithms."""
DATA_CATALOGS: Kind[DataCatalog] = Kind("taskworker.data_catalogs", DataCatalog)
"""For `services.plugin(DATA_CATALOGS, name)`: the data catalogues."""
SITE_CATALOGS: Kind[SiteCatalog] = Kind("taskworker.site_catalogs", SiteCatalog)
"""For `services.plugin(SITE_CATALOGS, name)`: the site catalogues."""
CREDENTIALS: Kind[Credentials] = Kind("taskworker.credentials", Credentials)
"""For `services.plugin(CREDENTIALS, name)`: the credentials plugins."""
FORMATS: Kind[TaskFormat] = Kind("taskworker.formats", TaskFormat)
FRONTENDS: Kind[FrontEnd] = Kind("taskworker.frontends", FrontEnd)
"""For `services.plugin(FRONTENDS, name)`: the front ends."""
SHAPERS: Kind[JobShaper] = Kind("taskworker.shapers", JobShaper, needs_override=True)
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
