"""The keys of `[data]` and `[credentials]` that the engine reads. Our plugins add the other keys."""

from worker.settings.base import NonNegative, Seconds, Section


class CatalogChoice(Section, frozen=True):
    """The keys of `[data]` that the engine reads."""

    catalog: str = "dbs"
    """The data catalogue plugin that looks up `inputDataset`."""
    file_catalog: str = "local"
    """The plugin that reads `Data.catalog`."""
    list_catalog: str = "user_files"
    """The plugin for a task that gives only `userInputFiles`."""


class CredentialChoice(Section, frozen=True):
    """The keys of `[credentials]` that the engine reads."""

    plugin: str = "none"
    """The credentials plugin: none, file or myproxy."""
    min_hours: NonNegative = 120
    """A DAG is submitted only with a proxy that lasts this long."""
    renew_below_hours: NonNegative = 48
    """A running DAG whose proxy has less left is given a new one."""
    renew_interval_s: Seconds = 3600
    """How often DAGs are checked for that."""
    siteconf: str | None = None
    """A copy of SITECONF. If a site's GlideinConfig/local-users.txt lists a user, that site is among the
    user's groups."""
