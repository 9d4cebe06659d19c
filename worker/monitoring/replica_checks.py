"""Checks of Redis's Sentinels and replicas."""

from collections.abc import Iterator
from typing import Any

from redis import AuthenticationError

from worker.contracts.findings import Finding, failed, ok, warning
from worker.services import Services
from worker.store.replicas import Replicas, Unreplicated, behind_sentinel, replicas_online
from worker.store.sentinel import Opinion, opinions, spelt


def wants_replica(services: Services) -> bool:
    return behind_sentinel(services.redis) or services.settings.storage.without_replica == "stop"


def check_sentinels(redis: Any) -> Iterator[Finding]:
    if not behind_sentinel(redis):
        return
    heard = sorted(opinions(redis), key=lambda opinion: opinion.sentinel)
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


def _fault(opinion: Opinion) -> str:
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
