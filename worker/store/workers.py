"""Which workers are alive."""

import os
import socket
import time
from typing import Any

from redis import Redis

BEAT_S = 5
_KEY = "tw:workers"


def worker_id(pid: int | None = None) -> str:
    return f"{socket.gethostname()}:{pid or os.getpid()}"


def beat(redis: Redis, worker: str) -> None:
    pipeline = redis.pipeline()
    pipeline.zadd(_KEY, {worker: time.time()})
    pipeline.zremrangebyscore(_KEY, 0, time.time() - 3600)
    pipeline.execute()


def leave(redis: Redis, worker: str) -> None:
    redis.zrem(_KEY, worker)


def alive(redis: Redis) -> list[str]:
    found: Any = redis.zrangebyscore(_KEY, time.time() - 3 * BEAT_S, "+inf")
    return [worker.decode() for worker in found]
