"""Checks of Redis, and of the workers that it knows."""

import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from redis import AuthenticationError, RedisError, ResponseError

from worker.contracts.findings import Finding, failed, ok, skipped, warning
from worker.errors import TaskWorkerError
from worker.services import Services
from worker.store import keys, workers

MAX_CLOCK_ERROR_S = 2
FULL = 0.8
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


def check_redis(services: Services) -> Iterator[Finding]:
    try:
        redis: Any = services.redis
        redis.set(keys.DOCTOR, 1, ex=60)  # a replica, or a Redis with a full disk, still answers PING
    except (TaskWorkerError, RedisError, OSError) as error:
        yield _unusable(services, error)
        yield from (skipped(check, "It needs Redis.") for check in ("persistence", "workers"))
        return
    yield _connection(services)
    yield _persistence(redis)
    yield _workers(services)


def _unusable(services: Services, error: Exception) -> Finding:
    if not services.settings.redis_url:
        problem = f"No Redis is named, and no local stack is running in {services.settings.home_path}."
        return failed("redis", problem, "Start one with `taskworker up`, or set redis_url.")
    if isinstance(error, TaskWorkerError):
        remedy = "Write redis_url as rediss://:PASSWORD@HOST:PORT/0, and percent-encode the password."
    elif isinstance(error, AuthenticationError):
        remedy = "Put Redis's password in redis_url, percent-encoded: rediss://:PASSWORD@HOST:PORT/0."
    elif "CERTIFICATE_REQUIRED" in str(error):
        remedy = "Redis wants a client certificate: add ssl_certfile and ssl_keyfile to redis_url."
    elif "CERTIFICATE" in str(error):
        remedy = "Use the host name in Redis's certificate, and add ?ssl_ca_certs=FILE to redis_url."
    elif isinstance(error, ResponseError):
        remedy = "Redis takes no writes. Name the primary, and see to its disk, memory and access rules."
    else:
        remedy = (
            "Start Redis, or correct the host and port in redis_url. "
            "A TLS port needs rediss://, and the files that the URL names must be readable."
        )
    return failed("redis", error, remedy)


def _connection(services: Services) -> Finding:
    redis: Any = services.redis
    url = urlsplit(services.settings.redis_url or "")
    place = url.netloc.rpartition("@")[2] or url.path
    before = time.time()
    seconds, microseconds = redis.time()
    theirs = seconds + microseconds / 1e6
    clock_error = max(before - theirs, theirs - time.time())
    if clock_error > MAX_CLOCK_ERROR_S:
        problem = f"This host's clock and that of {place} are {clock_error:.0f} s apart."
        return warning(
            "redis", problem, "Run NTP on both: retries, and recovery from crashes, go by the clock."
        )
    if url.scheme == "redis" and url.hostname not in _LOOPBACK:
        problem = f"The connection to {place} is not encrypted."
        return warning("redis", problem, "Use rediss://, as in config/production/redis.conf.")
    if url.scheme != "unix" and not url.password and "ssl_certfile" not in url.query:
        problem = f"{place} asks for no password, and whoever can reach it can act as any user."
        return warning("redis", problem, "Set requirepass in Redis, and put the password in redis_url.")
    return ok("redis", f"{place} takes writes{' over TLS' if url.scheme == 'rediss' else ''}.")


def _persistence(redis: Any) -> Finding:
    try:
        config = {name: redis.config_get(name).get(name) for name in _DURABLE}
        memory = redis.info("memory")
    except ResponseError:
        wanted = ", ".join(f"`{name} {value}`" for name, value in _DURABLE.items())
        return warning("persistence", "Redis does not show its configuration.", f"See that it has {wanted}.")
    if wrong := [name for name in _DURABLE if config[name] != _DURABLE[name]]:
        present = ", ".join(f"{name} is {config[name]}" for name in wrong)
        lines = " and ".join(f"`{name} {_DURABLE[name]}`" for name in wrong)
        return failed("persistence", f"Tasks can be lost: {present}.", f"Put {lines} in redis.conf.")
    if memory.get("maxmemory") and memory["used_memory"] > FULL * memory["maxmemory"]:
        problem = f"Redis uses {memory['used_memory_human']} of {memory['maxmemory_human']}."
        return warning("persistence", problem, "Raise maxmemory, or lower engine.keep_days.")
    return ok("persistence", "Every write is on disk before it is acknowledged, and nothing is evicted.")


def _workers(services: Services) -> Finding:
    alive = workers.alive(services.redis)
    if not alive:
        remedy = "Start one with `celery -A worker worker`. If one is running, compare its redis_url."
        return failed("workers", "No worker is alive.", remedy)
    hosts = {worker.rpartition(":")[0] for worker in alive}
    if len(hosts) > 1 and not services.settings.artifacts_url:
        problem = f"Workers run on {len(hosts)} hosts, and each keeps its artifacts in its own home."
        return warning("workers", problem, "Set artifacts_url to a store that all of them reach.")
    return ok("workers", f"{len(alive)} alive: {', '.join(sorted(alive))}.")
