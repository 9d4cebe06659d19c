"""The checks of Redis, of its Sentinels and replicas, and of the service's health as Redis has it."""

import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from redis import AuthenticationError, RedisError, ResponseError
from redis.exceptions import OutOfMemoryError
from redis.sentinel import MasterNotFoundError

from worker.contracts.base import Finding, failed, ok, skipped, warning
from worker.engine.waiting_tasks import waiting_tasks
from worker.errors import TaskWorkerError
from worker.health import Health, Kind, Level, health, room_in_words, waits_in_words
from worker.model.dataset import some_of
from worker.services import Services
from worker.store import keys
from worker.store.connection import time_at, trouble
from worker.store.replicas import Replicas, Unreplicated, behind_sentinel, replicas_online
from worker.store.restarts import unknown_dags
from worker.store.sentinel import FORM, SentinelReply, sentinel_replies, spelt

MAX_CLOCK_ERROR_S = 2
_PAGE = 500
_CHECKS = {
    **dict.fromkeys((Kind.NO_WORKER, Kind.WORKER, Kind.HOUSEKEEPER), "workers"),
    **dict.fromkeys((Kind.NO_SCHEDD, Kind.SCHEDD_UNREACHABLE, Kind.SCHEDD_FAILING, Kind.COLLECTOR), "pool"),
    **dict.fromkeys((Kind.STORAGE_LOW, Kind.STORAGE_FULL), "room"),
    **dict.fromkeys((Kind.STALLED, Kind.HELD_UP), "waiting for {}"),
    Kind.STEPS: "steps",
    Kind.RECURRING: "recurring",
    Kind.NO_REPLICA: "replicas",
    Kind.UNREADABLE: "records",
    Kind.DELIVERIES: "deliveries",
    Kind.UNKNOWN_DAGS: "unknown DAGs",
}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


def check_redis(services: Services) -> Iterator[Finding]:
    try:
        redis: Any = services.redis
        redis.set(keys.DOCTOR, 1, ex=60)  # a replica, or a Redis with a full disk, still answers PING
    except OutOfMemoryError as error:
        remedy = "Raise maxmemory with CONFIG SET. Until then no task moves on, and none can be killed."
        yield failed("redis", trouble(error), remedy)
        yield from (finding for finding in check_health(services) if finding.check == "room")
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
    yield from check_health(services)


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


def check_health(services: Services) -> Iterator[Finding]:
    """Yield the service's problems, and then what is known of the parts that have none."""
    names = services.store.names()
    for start in range(0, len(names), _PAGE):  # nobody else reads a task that has ended
        services.store.get_many(names[start : start + _PAGE])
    judged = health(services)
    problems = [
        (failed if p.level > Level.WARNING else warning)(_CHECKS[p.kind].format(p.subject), p.text, p.remedy)
        for p in judged.problems
    ]
    yield from problems
    troubled = {finding.check for finding in problems}
    yield from (one for one in _without_problems(services, judged) if one.check not in troubled)


def _without_problems(services: Services, judged: Health) -> Iterator[Finding]:
    if services.room.memory() is None:
        problem = "Redis forbids INFO, so new work is not refused before Redis is full."
        yield warning("room", problem, "Allow INFO in Redis's access rules.")
    else:
        yield ok("room", " ".join(room_in_words(*one) for one in services.room.spaces().items()))
    alive = [worker.name for worker in judged.workers]
    if (
        hosts := len({name.rpartition(":")[0] for name in alive})
    ) > 1 and not services.settings.artifacts_url:
        problem = f"Workers run on {hosts} hosts, and each keeps its artifacts in its own home."
        yield warning("workers", problem, "Set artifacts_url to a store that all of them reach.")
    else:
        yield ok("workers", f"{len(alive)} alive: {', '.join(alive)}.")
    yield ok("recurring", "No recurring action hangs or crashes.")
    waiting = {kind: tasks for kind, tasks in waiting_tasks(services).items() if tasks}
    for kind, tasks in waiting.items():
        yield ok(f"waiting for {kind}", waits_in_words(tasks))
    if not waiting and not {Kind.STEPS, Kind.UNREADABLE} & {problem.kind for problem in judged.problems}:
        yield ok("tasks", "None is held up, and every record can be read.")
    if tasks_of_dags := {dag.task for dag in unknown_dags(services.redis)}:
        yield ok(
            "unknown DAGs", f"None runs. In the last week, ended ones were seen of {some_of(tasks_of_dags)}."
        )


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
    if not (online := replicas_online(services.redis)):
        return
    try:
        Replicas(services.redis, services.settings.storage).confirm()
    except Unreplicated as error:
        remedy = "Fix the replica's connection to the master: see its log, and its masterauth."
        yield failed("replicas", f"{error} No request is taken, and no DAG starts.", remedy)
    else:
        yield ok("replicas", f"The master has {online}, and a write was confirmed.")
