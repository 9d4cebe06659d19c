"""Users' credentials."""

from worker.settings.base import Section


class CredentialSettings(Section, frozen=True):
    """Users' credentials."""

    plugin: str = "none"
    """The credentials plugin."""
