"""The one place that reaches into kombu."""

from typing import Any

from kombu.transport.redis import Channel


def survive_redis_restarts() -> None:
    """In kombu 5.7 a worker that holds a message exits when Redis goes away.

    Closing the channel first reads the reply to the BRPOP in flight. That read fails, and the rest of the
    clean-up is skipped. Closing once more, with no BRPOP left, completes it.
    """
    unpatched = Channel.close

    def close(channel: Any) -> None:
        try:
            unpatched(channel)
        except channel.connection_errors:
            unpatched(channel)

    Channel.close = close
