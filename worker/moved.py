"""Keeps modules that have moved importable under their old names."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "actions.payload.lfn": "worker.model.lfn",
    "actions.payload.storage": "worker.sites.storage",
    "actions.resubmitter.automatic": "worker.engine.automatic_reruns",
    "worker.bulk": "worker.model.bulk",
    "worker.condor.directory": "worker.schedds.directory",
    "worker.engine.dry_run": "worker.planning",
    "worker.engine.policy": "worker.engine.admission",
    "worker.engine.web": "worker.cli.web_server",
    "worker.https": "worker.settings.https",
    "worker.matching": "worker.sites.matching",
    "worker.matching.queues": "worker.sites.queues",
    "worker.matching.reasons": "worker.sites.reasons",
    "worker.matching.report": "worker.cli.match_report",
    "worker.monitoring.findings": "worker.contracts.findings",
    "worker.monitoring.timings": "worker.store.timings",
    "worker.placement": "worker.sites.placement",
    "worker.sandbox": "worker.store.sandbox",
    "worker.scheduling": "worker.schedds",
    "worker.settings.crabserver": "plugins.crabserver.settings",
    "worker.settings.credentials": "plugins.credentials.settings",
    "worker.settings.cric": "plugins.sites.settings",
    "worker.settings.data": "plugins.data.settings",
    "worker.settings.jdl": "plugins.formats.settings",
}
"""Old name to new. A package takes its modules with it, but for those that have a line of their own."""


def new_name(name: str) -> str | None:
    package, _, last = name.rpartition(".")
    return MOVED.get(name) or (f"{MOVED[package]}.{last}" if package in MOVED else None)


class Forwarder:
    """Finds an old name, and loads the very module that has the new one."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if new_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(str(new_name(module.__name__)))
