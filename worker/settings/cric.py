"""CRIC and the global blacklist."""

from worker.settings.base import Section


class CricSettings(Section, frozen=True):
    """CRIC and the global blacklist."""
