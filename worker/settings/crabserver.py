"""The crabserver front end."""

from worker.settings.base import Section


class CrabserverSettings(Section, frozen=True):
    """The crabserver front end."""

    url: str | None = None
    """https://<host>/crabserver/<instance>."""
