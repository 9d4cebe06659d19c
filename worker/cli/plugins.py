"""`taskworker plugins`."""

import sys

import click

from worker.cli.common import json_option, note, print_json, say, table
from worker.contracts.entry_points import Kind
from worker.contracts.registry import KINDS, mistyped_groups
from worker.errors import SettingsError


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
