"""Celery's configuration, with every patch to kombu's internals."""

import math
import time
from collections import UserDict
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from celery.app.utils import Settings as CeleryConfiguration
from celery.loaders.app import AppLoader
from kombu.transport.redis import Channel, QoS, SentinelChannel
from kombu.utils.json import dumps
from redis import ResponseError

from worker.settings import Settings
from worker.store.connection import redis_url
from worker.store.sentinel import SentinelUrl, sentinel_url, spelt

_PUT_BACK = "#!lua flags=allow-oom\nreturn redis.call('RPUSH', KEYS[1], ARGV[1])"

START = "taskworker.start"
"""Sent by the command line. The worker that takes it builds the chain from its own settings."""


def keep_messages_in_a_full_redis() -> None:
    """Patch kombu, so that a full Redis loses no message.

    kombu takes a message off its queue, and then stores it as unacknowledged. A Redis at its `maxmemory`
    refuses the second step, which would lose a task that a front end has pushed.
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


def since_last_asked_s(channel: Any) -> float:
    """kombu asks for a message with BRPOP every second, as long as the worker has room for one."""
    return float(time.monotonic() - (channel._brpop_sent_at or -math.inf))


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


def make_app(settings: Settings) -> Any:
    app = Celery("taskworker", set_as_current=False, loader=_NoConfigModule)
    app.conf.finalize()
    app.conf.update(
        broker_url=_broker_url(redis_url(settings)),
        broker_transport_options={
            "visibility_timeout": settings.engine.visibility_timeout_s,
            "unacked_restore_interval": min(5, settings.engine.visibility_timeout_s),
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 10,
            "socket_timeout": 15,
            "socket_connect_timeout": 5,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        # The worker must survive a Redis that refuses a command, as a replaced master does.
        broker_channel_error_retry=True,
        accept_content=["json"],
        task_ignore_result=True,
        # A taskworker.enqueue message is the task's only copy, so it must outlive a crash. A step's message
        # that comes twice does no harm: the second cannot take the lease.
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_time_limit=settings.engine.step_time_limit_s,
        worker_concurrency=settings.engine.processes,
        worker_prefetch_multiplier=1,
        worker_max_memory_per_child=settings.engine.max_process_memory_mb * 1024,
        worker_send_task_events=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_proc_alive_timeout=60,
    )
    if watched := sentinel_url(settings.redis_url):
        _through_sentinels(app, watched)
    object.__setattr__(app.conf, "__class__", _IgnoringEnvironment)
    return app


class _NoConfigModule(AppLoader):  # type: ignore[misc]
    """Ignores CELERY_CONFIG_MODULE, which may be set for another program."""

    def read_configuration(self, env: str = "") -> None:
        return None


class _IgnoringEnvironment(CeleryConfiguration):  # type: ignore[misc]
    """Ignores BROKER_URL and similar environment variables.

    Celery prefers them to its configuration, and would then send messages to another Redis than the one with
    the records.
    """

    @property
    def broker_url(self) -> str:
        return str(self["broker_url"])

    broker_read_url = broker_write_url = broker_url
    result_backend = None


class _HiddenOptions(UserDict[str, Any]):
    """Hides passwords: a worker reports its transport options to `celery inspect`, and Flower shows them."""

    def __json__(self) -> str:
        return "********"

    __repr__ = __json__


def _through_sentinels(app: Any, watched: SentinelUrl) -> None:
    log_in_behind_sentinels()
    app.conf.broker_url = ";".join(f"sentinel://{spelt(one)}/{watched.db}" for one in watched.sentinels)
    app.conf.broker_use_ssl = watched.tls or False
    app.conf.broker_transport_options.update(
        master_name=watched.master_name,
        login=_HiddenOptions(watched.login),
        sentinel_kwargs=_HiddenOptions(watched.sentinel_options),
    )


def _broker_url(url: str) -> str:
    """kombu spells a socket differently from redis-py, and by itself would not verify a TLS server."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return "redis+socket" + url.removeprefix("unix").replace("db=", "virtual_host=")
    if parts.scheme == "rediss" and "ssl_cert_reqs" not in parts.query:
        return f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"
    return url
