"""The checks of Redis, of its Sentinels and replicas, and of the workers that it knows."""

import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from redis import AuthenticationError, RedisError, ResponseError
from redis.exceptions import OutOfMemoryError
from redis.sentinel import MasterNotFoundError

from worker.contracts.base import Finding, failed, ok, skipped, warning
from worker.errors import TaskWorkerError
from worker.monitoring.task_checks import check_tasks
from worker.services import Services
from worker.store import keys, workers
from worker.store.connection import time_at, trouble
from worker.store.replicas import Replicas, Unreplicated, behind_sentinel, replicas_online
from worker.store.sentinel import FORM, SentinelReply, sentinel_replies, spelt
from worker.store.space import ARTIFACTS, REDIS, FreeSpace, Space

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
    room = FreeSpace(services.redis, services.settings)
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


def wants_replica(services: Services) -> bool:
    return behind_sentinel(services.redis) or services.settings.storage.without_replica == "stop"


def check_sentinels(redis: Any) -> Iterator[Finding]:
    if not behind_sentinel(redis):
        return
    heard = sorted(sentinel_replies(redis), key=lambda opinion: opinion.sentinel)
    sound = [opinion for opinion in heard if opinion.master]
    masters = sorted({spelt(opinion.master) for opinion in sound if opinion.master})
    known = max(len(heard), *(opinion.sentinels for opinion in heard))
    if faults := " ".join(_fault(opinion) for opinion in heard if not opinion.master):
        remedy = "Start them, or correct the hosts, the master's name and sentinel_password in redis_url."
        yield (warning if 2 * len(sound) > known else failed)("sentinels", faults, remedy)
    elif len(masters) > 1:
        remedy = "A failover may be under way. If this lasts, see that the Sentinels reach each other."
        yield failed("sentinels", f"They name different masters: {', '.join(masters)}.", remedy)
    elif len(heard) < max(3, known):
        remedy = "Run at least three, and name them all. `SENTINEL RESET` makes them forget one that is gone."
        yield warning("sentinels", f"redis_url names {len(heard)}, and they know of {known}.", remedy)
    elif any(opinion.sentinels < known for opinion in heard):
        remedy = "Give all the same password, and see that they reach each other."
        yield warning(
            "sentinels", "They do not all know of each other, so a failover may not happen.", remedy
        )
    else:
        yield ok("sentinels", f"All {len(heard)} name {masters[0]} as the master.")


def _fault(opinion: SentinelReply) -> str:
    if isinstance(opinion.error, AuthenticationError):
        return f"{spelt(opinion.sentinel)} refuses the sentinel_password in redis_url, or wants one."
    return f"{spelt(opinion.sentinel)}: {str(opinion.error or 'It considers the master down').rstrip('.')}."


def check_replicas(services: Services) -> Iterator[Finding]:
    online = replicas_online(services.redis)
    if not online and not wants_replica(services):
        return
    remedy = "Start a replica, or fix its connection to the master: see its log, and its masterauth."
    try:
        Replicas(services.redis, services.settings.storage).confirm()
    except Unreplicated as error:
        yield failed("replicas", f"{error} No request is taken, and no DAG starts.", remedy)
        return
    if online:
        yield ok("replicas", f"The master has {online}, and a write was confirmed.")
    else:
        yield warning(
            "replicas", "The master has none. The service goes on, with one copy of each task.", remedy
        )
