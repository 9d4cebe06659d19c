"""The settings of the webhook."""

from typing import Annotated

import msgspec

from worker.api import EventKind, PluginSettings, Seconds


class WebhookSettings(PluginSettings, frozen=True):
    """The listener that posts each event as JSON."""

    table = "webhook"

    url: Annotated[str, msgspec.Meta(pattern=r"^https?://[^/\s]")] | None = None
    """The URL to post to. Without it, nothing is posted."""
    secret: str | None = None
    """Signs each body: the header X-Taskworker-Signature is `sha256=` and its HMAC in hex."""
    events: tuple[EventKind, ...] = tuple(EventKind)
    """The kinds of event to post."""
    timeout_s: Seconds = 10
    """A call fails if the server sends nothing for this long."""
