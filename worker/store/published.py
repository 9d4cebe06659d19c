"""The workers' limits in Redis, so that commands on any machine judge a task as the workers will."""

from contextlib import suppress
from typing import cast

from redis import Redis

from worker.errors import Fail
from worker.model.base import dump, load
from worker.settings import Settings
from worker.settings.published import Table, adopted, published, undecided
from worker.store import keys

_latest: list[tuple[Settings, bytes, Settings]] = []


def publish(redis: Redis, settings: Settings) -> None:
    """The limits stay in Redis when the workers stop. If workers disagree, the last to write wins."""
    content = dump(published(settings))
    if redis.get(keys.LIMITS) != content:
        redis.set(keys.LIMITS, content)


def workers_settings(redis: Redis, own: Settings) -> Settings:
    """Return `own` with the workers' limits in it. If they have published none, the limits are unknown."""
    if content := cast(bytes | None, redis.get(keys.LIMITS)):
        with suppress(ValueError, Fail):  # damaged, or from a later release
            return _adopted(own, content)
    return undecided(own)


def _adopted(own: Settings, content: bytes) -> Settings:
    """Cache the last result for scripts that submit many tasks. lru_cache cannot hash Settings."""
    for known_own, known_content, settings in _latest:
        if known_own is own and known_content == content:
            return settings
    settings = adopted(own, load(content, Table))
    _latest[:] = [(own, content, settings)]
    return settings
