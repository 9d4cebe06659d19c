"""The one place that reaches into kombu."""

from typing import Any

from kombu.transport.redis import Channel, SentinelChannel

from worker.store.overdraft import OverdraftRedis


def work_on_a_full_redis() -> None:
    """Or no kill could be sent, and a worker would lose each message that it took and could not note."""
    Channel._get_client = lambda _: OverdraftRedis


def log_in_behind_sentinels() -> None:
    """By the transport option `login`. Of several URLs, Celery hides only the first one's password."""

    def parameters(channel: Any, asynchronous: bool = False) -> Any:
        login = channel.connection.client.transport_options.get("login", {})
        return {**Channel._connparams(channel, asynchronous), **login}

    SentinelChannel._connparams = parameters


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
