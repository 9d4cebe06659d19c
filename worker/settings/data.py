"""Data discovery and splitting."""

from worker.settings.base import Section


class DataSettings(Section, frozen=True):
    """Data discovery and splitting."""
