"""The settings of the webhook."""

from typing import Annotated

import msgspec

from worker.model.events import EventKind
from worker.settings.base import PluginSettings, Seconds


class WebhookSettings(PluginSettings, frozen=True):
    """The listener that posts each event as JSON."""

    table = "webhook"

    url: Annotated[str, msgspec.Meta(pattern=r"^https?://[^/\s]")] | None = None
    """Where to. Without it, nothing is posted."""
    secret: str | None = None
    """Signs each body: the header X-Taskworker-Signature is `sha256=` and its HMAC in hex."""
    events: tuple[EventKind, ...] = tuple(EventKind)
    """The kinds to post."""
    timeout_s: Seconds = 10
    """A call is cut when the server has been silent this long."""
