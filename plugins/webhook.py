"""The listener that posts each event to a URL."""

import hmac
from functools import cached_property

import httpx
import msgspec

from plugins.settings import WebhookSettings
from worker.api import Listener, Retry, TaskEvent, https_client


class Webhook(Listener):
    def in_use(self) -> bool:
        return self.settings.of(WebhookSettings).url is not None

    @cached_property
    def _client(self) -> httpx.Client:
        return https_client(self.settings.tls, self.settings.of(WebhookSettings).timeout_s, identify=False)

    def hear(self, event: TaskEvent) -> None:
        own = self.settings.of(WebhookSettings)
        if not own.url or event.kind not in own.events:
            return
        body = msgspec.json.encode(event)
        headers = {"Content-Type": "application/json"}
        if own.secret:
            headers["X-Taskworker-Signature"] = (
                f"sha256={hmac.new(own.secret.encode(), body, 'sha256').hexdigest()}"
            )
        # A webhook's URL often contains a secret, so no message shows it.
        try:
            with self._client.stream("POST", own.url, content=body, headers=headers) as reply:
                if not reply.is_success:
                    raise Retry(f"webhook.url answered {reply.status_code}.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Retry(f"webhook.url cannot be reached: {type(error).__name__}.") from None
