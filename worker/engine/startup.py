"""What a worker checks before it starts."""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from worker.contracts import registry
from worker.contracts.actions import RecurringAction
from worker.contracts.entry_points import Kind
from worker.contracts.services import Services
from worker.engine.chains import faults_of
from worker.errors import SettingsError
from worker.model.states import Command
from worker.settings import Settings


def check_plugins(services: Services) -> None:
    """Raise SettingsError unless every plugin that the settings or a task can name loads."""
    settings = services.settings
    chains, data = settings.chains, settings.data
    _check_tables(settings)
    placed = (name for names in (*chains.before.values(), *chains.after.values()) for name in names)
    actions = {*(name for command in Command for name in chains.of(command)), *placed, *settings.retries}
    wanted: list[tuple[Kind[object], str]] = [
        *((registry.ACTIONS, name) for name in sorted(actions)),
        (registry.PICKERS, settings.schedds.picker),
        (registry.SITE_CATALOGS, settings.sites.catalog),
        (registry.CREDENTIALS, settings.credentials.plugin),
        *((registry.FRONTENDS, name) for name in (settings.front_end, *registry.FRONTENDS.entries())),
    ]
    for kind, name in wanted:
        services.plugin(kind, name)
    for name in (data.catalog, data.file_catalog, data.list_catalog):
        registry.DATA_CATALOGS.load(name)
    for kind in (registry.SPLITTERS, registry.DATA_CATALOGS, registry.FORMATS):
        for name in kind.entries():
            kind.load(name)
    recurring_actions(services)
    faults = [
        *registry.mistyped_groups(),
        *_unknown_hooks(services),
        *faults_of(chains, partial(services.plugin, registry.ACTIONS)),
    ]
    if faults:
        raise SettingsError(f"Settings: {' '.join(dict.fromkeys(faults))}")


def recurring_actions(services: Services) -> dict[str, RecurringAction]:
    """Return the recurring actions that the settings list, and any essential one that they leave out."""
    chains, kind = services.settings.chains, registry.RECURRING
    actions = {name: services.plugin(kind, name) for name in (*chains.recurring, *chains.also_recurring)}
    for name in kind.entries().keys() - actions.keys():
        with suppress(SettingsError):  # a broken plugin that the settings do not list is ignored
            action = kind.load(name)
            if vars(action).get("essential") and not any(isinstance(a, action) for a in actions.values()):
                actions[name] = services.plugin(kind, name)
    return actions


def _check_tables(settings: Settings) -> None:
    declared = {name: registry.SETTINGS.load(name) for name in registry.SETTINGS.entries()}
    for name, kind in declared.items():
        if getattr(kind, "table", None) != name:
            raise SettingsError(f"{name!r} in {registry.SETTINGS.group} must have `table = {name!r}`.")
        settings.of(kind)
    shipped = {name for name, kind in declared.items() if isinstance(getattr(settings, name, None), kind)}
    # A table that nobody declares may belong to a plugin that reads it by itself.
    for name in sorted(settings.plugins.keys() - (declared.keys() - shipped)):
        if name in shipped:
            raise SettingsError(f"Settings: write [{name}], not [plugins.{name}].")
        unset = declared.keys() - shipped - settings.plugins.keys()
        if close := difflib.get_close_matches(name.lower(), unset, n=1, cutoff=0.7):
            raise SettingsError(f"Settings: no plugin reads [plugins.{name}]. Did you mean {close[0]}?")


def _unknown_hooks(services: Services) -> Iterator[str]:
    installed: set[str] = set()
    for kind in (registry.SHAPERS, registry.LISTENERS, registry.DELIVERIES):
        services.hooks(kind)
        installed.update(kind.entries())
    for name in sorted(set(services.settings.hooks.disabled) - installed):
        yield f"hooks.disabled names {name!r}, which is not among {', '.join(sorted(installed))}."
