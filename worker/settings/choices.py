"""The part of two tables that the engine reads. The plugins that they choose add the rest."""

from worker.settings.base import NonNegative, Seconds, Section


class CatalogChoice(Section, frozen=True):
    """The keys of `[data]` that the engine reads."""

    catalog: str = "dbs"
    """The data catalogue plugin that looks up `inputDataset`."""
    file_catalog: str = "local"
    """The one that reads `Data.catalog`."""
    list_catalog: str = "user_files"
    """The one that takes `userInputFiles` alone."""


class CredentialChoice(Section, frozen=True):
    """The keys of `[credentials]` that the engine reads."""

    plugin: str = "none"
    """The credentials plugin: none, file or myproxy."""
    min_hours: NonNegative = 120
    """A DAG is submitted only with a proxy that lasts this long."""
    renew_below_hours: NonNegative = 48
    """A running DAG whose proxy has less left is given a new one."""
    renew_interval_s: Seconds = 3600
    """How often such DAGs are looked for."""
    siteconf: str | None = None
    """A copy of SITECONF. A site whose GlideinConfig/local-users.txt lists a user is one of their groups."""
