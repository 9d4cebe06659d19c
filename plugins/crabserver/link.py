"""A process's connections to crabserver."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from plugins.crabserver.cache import Cache
from plugins.crabserver.rest import Rest
from worker.services import Services


@dataclass(frozen=True)
class Link:
    rest: Rest
    cache: Cache


_links: "WeakKeyDictionary[Services, Link]" = WeakKeyDictionary()


def link_of(services: Services) -> Link:
    """Kept, because a TLS handshake costs more than most calls."""
    if services not in _links:
        rest = Rest(services.settings)
        _links[services] = Link(rest, Cache(rest, services.settings))
    return _links[services]
