"""Checks of Redis, and of the workers that it knows."""

import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from redis import AuthenticationError, RedisError, ResponseError
from redis.exceptions import OutOfMemoryError
from redis.sentinel import MasterNotFoundError

from worker.contracts.findings import Finding, failed, ok, skipped, warning
from worker.errors import TaskWorkerError
from worker.monitoring.replica_checks import check_replicas, check_sentinels
from worker.monitoring.task_checks import check_tasks
from worker.services import Services
from worker.store import keys, workers
from worker.store.connection import time_at, trouble
from worker.store.replicas import behind_sentinel
from worker.store.room import ARTIFACTS, REDIS, Room, Space
from worker.store.sentinel import FORM, spelt

MAX_CLOCK_ERROR_S = 2
_STORES = {REDIS: "Redis", ARTIFACTS: "The artifact store"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


def check_redis(services: Services) -> Iterator[Finding]:
    try:
        redis: Any = services.redis
        redis.set(keys.DOCTOR, 1, ex=60)  # a replica, or a Redis with a full disk, still answers PING
    except OutOfMemoryError as error:
        remedy = "Raise maxmemory with CONFIG SET. Until then no task moves on, and none can be killed."
        yield failed("redis", trouble(error), remedy)
        yield _room(services)
        yield from (skipped(check, "It needs Redis.") for check in ("persistence", "workers", "tasks"))
        return
    except (TaskWorkerError, RedisError, OSError) as error:
        yield _unusable(services, error)
        if isinstance(error, RedisError):
            yield from check_sentinels(services.redis)
        yield from (
            skipped(check, "It needs Redis.") for check in ("persistence", "room", "workers", "tasks")
        )
        return
    yield _connection(services)
    yield from check_sentinels(redis)
    yield from check_replicas(services)
    yield _persistence(redis)
    yield _room(services)
    yield _workers(services)
    yield from check_tasks(services)


def _unusable(services: Services, error: Exception) -> Finding:
    if not services.settings.redis_url:
        problem = f"No Redis is named, and no local stack is running in {services.settings.home_path}."
        return failed("redis", problem, "Start one with `taskworker up`, or set redis_url.")
    if isinstance(error, TaskWorkerError):
        remedy = (
            f"Write redis_url as rediss://:PASSWORD@HOST:PORT/0 or {FORM}, and percent-encode the password."
        )
        return failed("redis", error, remedy)
    if isinstance(error, MasterNotFoundError):
        remedy = "Fix what the check `sentinels` reports."
    elif isinstance(error, AuthenticationError):
        remedy = "Put Redis's password in redis_url, percent-encoded: rediss://:PASSWORD@HOST:PORT/0."
    elif "CERTIFICATE_REQUIRED" in str(error):
        remedy = "Redis wants a client certificate: add ssl_certfile and ssl_keyfile to redis_url."
    elif "CERTIFICATE" in str(error):
        remedy = "Use the host name in Redis's certificate, and add ?ssl_ca_certs=FILE to redis_url."
    elif isinstance(error, ResponseError):
        remedy = "Redis takes no writes. Name the primary, and check its disk, memory and access rules."
    else:
        remedy = (
            "Start Redis, or correct the host and port in redis_url. "
            "A TLS port needs rediss://, and the files that the URL names must be readable."
        )
    return failed("redis", trouble(error), remedy)


def _connection(services: Services) -> Finding:
    redis: Any = services.redis
    url = urlsplit(services.settings.redis_url or "")
    scheme = url.scheme.removesuffix("+sentinel")
    before = time.time()
    theirs = time_at(redis)
    if behind_sentinel(redis):
        host, place = redis.connection_pool.master_address[0], spelt(redis.connection_pool.master_address)
    else:
        host, place = url.hostname, url.netloc.rpartition("@")[2] or url.path
    clock_error = max(before - theirs, theirs - time.time())
    if clock_error > MAX_CLOCK_ERROR_S:
        problem = f"This host's clock and that of {place} are {clock_error:.0f} s apart."
        remedy = "Run NTP on both. Tasks go by Redis's clock, but certificates and proxies by each host's."
        return warning("redis", problem, remedy)
    if scheme == "redis" and host not in _LOOPBACK:
        problem = f"The connection to {place} is not encrypted."
        return warning("redis", problem, "Use rediss://, as in config/production/redis.conf.")
    if scheme != "unix" and not url.password and "ssl_certfile" not in url.query:
        problem = f"{place} asks for no password, and whoever can reach it can act as any user."
        return warning("redis", problem, "Set requirepass in Redis, and put the password in redis_url.")
    return ok("redis", f"{place} takes writes{' over TLS' if scheme == 'rediss' else ''}.")


def unsafe_settings(redis: Any) -> dict[str, str] | None:
    """Return the settings under which Redis can lose a task; None if it forbids CONFIG GET."""
    try:
        config = {name: redis.config_get(name).get(name) for name in _DURABLE}
    except ResponseError:
        return None
    return {name: value for name, value in config.items() if value != _DURABLE[name]}


def _persistence(redis: Any) -> Finding:
    if (wrong := unsafe_settings(redis)) is None:
        wanted = ", ".join(f"`{name} {value}`" for name, value in _DURABLE.items())
        return warning("persistence", "Redis does not show its configuration.", f"Give it {wanted}.")
    if wrong:
        present = ", ".join(f"{name} is {value}" for name, value in wrong.items())
        lines = " and ".join(f"`{name} {_DURABLE[name]}`" for name in wrong)
        return failed("persistence", f"Tasks can be lost: {present}.", f"Put {lines} in redis.conf.")
    return ok("persistence", "Every write is on disk before it is acknowledged, and nothing is evicted.")


def _room(services: Services) -> Finding:
    room = Room(services.redis, services.settings)
    spaces = room.spaces()
    detail = " ".join(_in_words(_STORES[store], space) for store, space in spaces.items())
    if not any(space.low for space in spaces.values()):
        if room.memory() is None:
            problem = "Redis forbids INFO, so new work is not refused before Redis is full."
            return warning("room", problem, "Allow INFO in Redis's access rules.")
        return ok("room", detail)
    more = {REDIS: "raise maxmemory", ARTIFACTS: "enlarge the artifact store"}
    ways = " and ".join(more[store] for store, space in spaces.items() if space.low)
    remedy = f"Delete ended tasks with `taskworker purge --older-than DAYS --yes`, or {ways}."
    return (failed if any(space.full for space in spaces.values()) else warning)("room", detail, remedy)


def _in_words(store: str, space: Space) -> str:
    free = "no known limit" if space.free is None else f"{space.free / 2**20:,.0f} MB free"
    if space.full:
        return f"{store} is full{'' if space.free is None else f' ({free})'}, so new work is refused."
    return f"{store} is short of room ({free})." if space.low else f"{store} has {free}."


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
