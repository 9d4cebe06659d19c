"""The connection to Redis."""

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
    return settings.redis_url


def connect(settings: Settings) -> Redis:
    try:
        # A write whose reply was lost must not be sent again behind the caller's back.
        return Redis.from_url(
            redis_url(settings), socket_timeout=15, socket_connect_timeout=5, retry=Retry(NoBackoff(), 0)
        )
    except ValueError:
        raise SettingsError("Settings: redis_url must be a redis://, rediss:// or unix:// URL.") from None
