"""Flower and metrics."""

from typing import Annotated

import msgspec

from worker.settings.base import Section

Port = Annotated[int, msgspec.Meta(gt=0, lt=65536)]


class MonitoringSettings(Section, frozen=True):
    """Flower and metrics."""

    flower_port: Port | None = None
    """Flower's port. By default `up` picks a free one and keeps it, and `celery -A worker flower` uses
    5555."""
    metrics_address: str = "127.0.0.1"
    """The address on which `taskworker metrics` listens. It asks for no login."""
    metrics_port: Port = 9808
    """The port on which it listens."""
