"""Flower and metrics."""

from worker.settings.base import Section


class MonitoringSettings(Section, frozen=True):
    """Flower and metrics."""
