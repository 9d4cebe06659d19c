"""Flower's broker page behind Sentinel. By itself it knows only the first Sentinel, and database 0."""

from typing import Any

from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff

from worker.store.sentinel import TIMEOUT_S, SentinelUrl


def ask_every_sentinel(watched: SentinelUrl) -> None:
    from flower.utils.broker import RedisSentinel

    def master(*_: Any) -> Any:
        once = {"retry": Retry(NoBackoff(), 0), "socket_timeout": TIMEOUT_S}
        sentinels: Any = Sentinel(watched.sentinels, sentinel_kwargs=once | watched.sentinel_options)
        return sentinels.master_for(watched.master_name, **once, **watched.server_options)

    RedisSentinel._get_redis_client = master
