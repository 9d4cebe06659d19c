"""Which workers are alive."""

import os
import socket
from typing import Any

from redis import Redis

from worker import clock
from worker.store import keys

BEAT_S = 5


def worker_id(pid: int | None = None) -> str:
    return f"{socket.gethostname()}:{pid or os.getpid()}"


def beat(redis: Redis, worker: str) -> None:
    pipeline = redis.pipeline()
    pipeline.zadd(keys.WORKERS, {worker: clock.now()})
    pipeline.zremrangebyscore(keys.WORKERS, 0, clock.now() - 3600)
    pipeline.execute()


def leave(redis: Redis, worker: str) -> None:
    redis.zrem(keys.WORKERS, worker)


def alive(redis: Redis) -> list[str]:
    found: Any = redis.zrangebyscore(keys.WORKERS, clock.now() - 3 * BEAT_S, "+inf")
    return [worker.decode() for worker in found]
