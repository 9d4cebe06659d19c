"""`taskworker settings`."""

from collections.abc import Iterator

import click

from worker.cli.common import say
from worker.cli.reference import tables
from worker.contracts.registry import SETTINGS
from worker.settings import Settings


@click.command()
def settings() -> None:
    """Describe every setting, also those of the installed plugins."""
    say("\n".join([*tables(Settings, "", ""), *_of_third_parties()]))


def _of_third_parties() -> Iterator[str]:
    for name in sorted(SETTINGS.entries()):
        if not isinstance(getattr(Settings(), name, None), kind := SETTINGS.load(name)):
            yield from tables(kind, f"plugins.{name}", "", strict=False)
