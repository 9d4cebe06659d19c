"""`taskworker doctor`, `plugins` and `settings`, which check and describe this installation."""

import sys
from collections.abc import Iterator

import click

from worker import logs
from worker.cli.common import json_option, note, print_json, say, table
from worker.cli.reference import tables
from worker.client.client import Client
from worker.contracts.base import Finding, Verdict
from worker.contracts.registry import KINDS, SETTINGS, mistyped_groups
from worker.contracts.services import Kind
from worker.errors import SettingsError
from worker.monitoring.doctor import examine
from worker.settings import Settings


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this installation and the services that it names, and say how to fix each problem."""
    logs.configure("error")
    findings = []
    for finding in examine(_started):
        findings.append(finding)
        if not as_json:
            _show(finding)
    failures = sum(finding.verdict is Verdict.FAILED for finding in findings)
    if as_json:
        print_json({"ok": not failures, "checks": findings})
    else:
        say(f"\n{failures} check(s) failed." if failures else "\nNo check failed.")
    sys.exit(bool(failures))


def _started(settings: Settings) -> Settings:
    client = click.get_current_context().with_resource(Client(settings))
    client.has_workers()
    return client.services.settings


def _show(finding: Finding) -> None:
    verdict = finding.verdict.upper() if finding.remedy else finding.verdict
    say(f"{verdict:<8} {finding.check}: {finding.detail}")
    if finding.remedy:
        say(f"{'':<8} Remedy: {finding.remedy}")


def _problem(kind: Kind[object], name: str) -> str | None:
    try:
        kind.load(name)
    except SettingsError as error:
        return str(error)
    return None


@click.command()
@json_option
def plugins(as_json: bool) -> None:
    """List the installed actions and plugins."""
    found = [
        {
            "group": kind.group,
            "name": name,
            "object": entry.value,
            "package": entry.dist.name if entry.dist else None,
            "problem": _problem(kind, name),
        }
        for kind in KINDS
        for name, entry in kind.entries().items()
    ]
    if as_json:
        print_json(found)
    else:
        rows = [[value or "" for value in plugin.values()] for plugin in found]
        say(table([["Group", "Name", "Object", "Package", ""], *rows]))
    for message in (mistyped := list(mistyped_groups())):
        note(message)
    sys.exit(bool(mistyped) or any(plugin["problem"] for plugin in found))


@click.command()
def settings() -> None:
    """Describe every setting, also those of the installed plugins."""
    say("\n".join([*tables(Settings, "", ""), *_of_third_parties()]))


def _of_third_parties() -> Iterator[str]:
    for name in sorted(SETTINGS.entries()):
        if not isinstance(getattr(Settings(), name, None), kind := SETTINGS.load(name)):
            yield from tables(kind, f"plugins.{name}", "", strict=False)
