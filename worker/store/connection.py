"""The connection to Redis."""

import re

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from worker.errors import Fail, SettingsError
from worker.settings import Settings


def redis_url(settings: Settings) -> str:
    if not settings.redis_url:
        raise Fail(
            "No Redis is named and no local stack is running. Start one with `taskworker up`, "
            "or set redis_url in the settings."
        )
    # The libraries would take a part of such a password for the host, look it up and print it.
    if re.match(r"rediss?://[^/?#]*[/?#][^=]*@", settings.redis_url):
        raise SettingsError("Settings: the password in redis_url has a bare /, ? or #. Percent-encode it.")
    return settings.redis_url


def connect(settings: Settings) -> Redis:
    try:
        # A write whose reply was lost must not be sent again behind the caller's back.
        redis = Redis.from_url(
            redis_url(settings), socket_timeout=15, socket_connect_timeout=5, retry=Retry(NoBackoff(), 0)
        )
        pool = redis.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # checks the URL's options, without connecting
    except TypeError as error:
        raise SettingsError(
            f"Settings: redis_url has an option that redis-py does not know: {error}"
        ) from None
    except ValueError:
        raise SettingsError("Settings: redis_url must be a redis://, rediss:// or unix:// URL.") from None
    return redis
