"""What a worker checks before it starts: that its plugins load, and that each chain can work."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from worker.contracts import registry
from worker.contracts.actions import JOBS, Action, RecurringAction
from worker.contracts.services import Kind, Services
from worker.errors import SettingsError
from worker.model.states import Command
from worker.settings import Settings
from worker.settings.core import ChainSettings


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


def faults_of(chains: ChainSettings, action_named: Callable[[str], Action]) -> Iterator[str]:
    listed = {*chains.submit, *chains.resubmit, *chains.kill}
    for side, placed in (("before", chains.before), ("after", chains.after)):
        for anchor in sorted(placed.keys() - listed):
            yield f"chains.{side} names {anchor}, which is none of {', '.join(sorted(listed))}."
    for command in Command:
        actions = [(name, action_named(name)) for name in chains.of(command)]
        yield from _faults(f"the {command.lower()} chain", actions, has_jobs=command is Command.RESUBMIT)
    if chains.of(Command.SUBMIT)[-1] != chains.of(Command.RESUBMIT)[-1]:
        yield "chains.submit and chains.resubmit must end in the same action, which follows the jobs."


def _faults(chain: str, actions: list[tuple[str, Action]], *, has_jobs: bool) -> Iterator[str]:
    """An action that does not declare `makes` is assumed to make whatever later actions need."""
    made = {JOBS} if has_jobs else set()
    for index, (name, action) in enumerate(actions):
        later = actions[index + 1 :]
        if action.last and later:
            yield f"In {chain}, {later[0][0]} would never run: {name} must be the last action."
        for need in sorted({*action.needs, *action.uses} - made):
            if maker := next((other for other, each in later if need in (each.makes or ())), None):
                yield f"In {chain}, {name} needs {need}, and so must come after {maker}."
            elif need in action.needs and all(each.makes is not None for _, each in actions[:index]):
                yield f"In {chain}, {name} needs {need}, which no action before it makes."
        made.update(action.makes or ())
    name, action = actions[-1]
    if action.makes is not None and not any(each.last for _, each in actions):
        yield f"{chain.capitalize()} ends in {name}, which cannot end a task."
