"""The job wrapper and where outputs go."""

from worker.settings.base import Section


class StageOutSettings(Section, frozen=True):
    """The job wrapper and where outputs go."""
