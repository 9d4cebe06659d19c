"""Every patch to kombu's internals."""

from typing import Any

from kombu.transport.redis import Channel, QoS, SentinelChannel
from kombu.utils.json import dumps
from redis import ResponseError

_PUT_BACK = "#!lua flags=allow-oom\nreturn redis.call('RPUSH', KEYS[1], ARGV[1])"


def keep_messages_in_a_full_redis() -> None:
    """kombu takes a message off its queue, and then stores it as unacknowledged.

    A Redis at its `maxmemory` refuses the second step, which would lose a task that a front end has pushed.
    So the message goes back into its queue, which takes no more memory than it did before.
    """
    unpatched = QoS.append

    def append(qos: Any, message: Any, delivery_tag: str) -> None:
        try:
            unpatched(qos, message, delivery_tag)
        except ResponseError:
            with qos.channel.conn_or_acquire() as redis:
                redis.eval(_PUT_BACK, 1, message.delivery_info["routing_key"], dumps(message._raw))
            raise

    QoS.append = append


def queue_length(channel: Any, queue: str) -> int:
    """kombu counts within a transaction, which a Redis at its `maxmemory` refuses."""
    return sum(channel.client.llen(channel._q_for_pri(queue, step)) for step in channel.priority_steps)


def log_in_behind_sentinels() -> None:
    """Pass Redis's password in the transport option `login`, not in the sentinels' URLs.

    Celery logs the URLs, and hides the password only in the first.
    """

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
