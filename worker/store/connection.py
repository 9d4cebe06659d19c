"""The connection to Redis, and messages for its errors."""

import re
from functools import partial
from typing import Any

from redis import AuthenticationError, ConnectionError, Redis, RedisError, ResponseError, TimeoutError
from redis.backoff import NoBackoff
from redis.exceptions import BusyLoadingError, NoPermissionError, OutOfMemoryError, ReadOnlyError
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from worker import clock
from worker.errors import Fail, SettingsError
from worker.settings import Settings
from worker.store.replicas import Unreplicated
from worker.store.sentinel import SharedSentinels, sentinel_url

_MAX_CONNECTIONS = 1000
"""Each thread of a housekeeper may need one."""


def redis_url(settings: Settings) -> str:
    if not settings.redis_url:
        raise Fail(
            "No Redis is named and no local stack is running. Start one with `taskworker up`, "
            "or set redis_url in the settings."
        )
    # The libraries would take a part of such a password for the host, look it up and print it.
    if re.match(r"rediss?(\+sentinel)?://[^/?#]*[/?#][^=]*@", settings.redis_url):
        raise SettingsError("Settings: the password in redis_url has a bare /, ? or #. Percent-encode it.")
    return settings.redis_url


def connect(settings: Settings) -> Redis:
    """Return a client. From now on, `clock.now` in this process gives that Redis's time."""
    redis = _client(settings)
    clock.follow(partial(_time_unless_away, redis))
    return redis


def time_at(redis: Any) -> float:
    """Ask Redis for its time. Use this instead of `clock.now` for a decision that cannot be undone."""
    seconds, microseconds = redis.time()
    return float(seconds + microseconds / 1e6)


def _time_unless_away(redis: Redis) -> float | None:
    try:
        return time_at(redis)
    except RedisError:
        return None


def _client(settings: Settings) -> Redis:
    url = redis_url(settings)
    options: dict[str, Any] = {
        "socket_timeout": 15,
        "socket_connect_timeout": 5,
        "max_connections": _MAX_CONNECTIONS,
        # A write whose reply was lost must not be repeated without the caller knowing.
        "retry": Retry(NoBackoff(), 0),
    }
    if watched := sentinel_url(url):
        sentinels: Any = SharedSentinels(watched.sentinels, sentinel_kwargs=watched.sentinel_options)
        master: Redis = sentinels.master_for(watched.master_name, Redis, **options, **watched.server_options)
        return master
    try:
        redis = Redis.from_url(url, **options)
        pool = redis.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # checks the URL's options, without connecting
    except TypeError as error:
        raise SettingsError(
            f"Settings: redis_url has an option that redis-py does not know: {error}"
        ) from None
    except ValueError:
        raise SettingsError(
            "Settings: redis_url must be a redis://, rediss:// or unix:// URL, "
            "or begin with redis+sentinel:// or rediss+sentinel://."
        ) from None
    return redis


def is_wrong_type(error: BaseException) -> bool:
    """Whether one key is damaged, as opposed to Redis being in trouble."""
    return isinstance(error, ResponseError) and "WRONGTYPE" in str(error)


def trouble(error: BaseException) -> str:
    """Say what an error of redis-py, or kombu's wrapping of one, means."""
    while not isinstance(error, ConnectionError | TimeoutError | ResponseError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, Unreplicated):
        return str(error)
    if isinstance(error, MasterNotFoundError):
        return _no_master(str(error))
    if isinstance(error, AuthenticationError):
        return "Redis refuses the password in redis_url, or wants one."
    if isinstance(error, OutOfMemoryError):
        return "Redis is full: it has reached its maxmemory."
    meanings: list[tuple[bool, str]] = [
        (isinstance(error, BusyLoadingError), "Redis is starting"),
        (isinstance(error, ReadOnlyError), "Redis is a replica, and takes no writes"),
        (isinstance(error, NoPermissionError), "Redis's access rules forbid a command"),
        ("MISCONF" in str(error), "Redis cannot write to its disk, which may be full"),
        ("NOREPLICAS" in str(error), "Redis takes no writes without a replica"),
        ("CERTIFICATE" in str(error), "Redis and this host do not trust each other's certificates"),
        (isinstance(error, ResponseError), "Redis refused a command"),
    ]
    return f"{next((meaning for applies, meaning in meanings if applies), 'Redis is away')}: {error}"


def _no_master(details: str) -> str:
    """redis-py gives the Sentinels' errors only as text, among pages of its own options."""
    if "AuthenticationError" in details:
        return "A Sentinel refuses the sentinel_password in redis_url, or wants one."
    if "CERTIFICATE" in details:
        return "A Sentinel and this host do not trust each other's certificates."
    return "Redis is away: no Sentinel names a master that is up."
