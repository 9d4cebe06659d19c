"""A process's connections to crabserver."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from plugins.crabserver.cache import Cache
from plugins.crabserver.rest import Rest
from worker.api import Services


@dataclass(frozen=True)
class Clients:
    rest: Rest
    cache: Cache


_clients: "WeakKeyDictionary[Services, Clients]" = WeakKeyDictionary()


def clients_of(services: Services) -> Clients:
    """Return the process's clients. They are reused, because a TLS handshake costs more than most calls."""
    if services not in _clients:
        rest = Rest(services.settings)
        _clients[services] = Clients(rest, Cache(rest, services.settings))
    return _clients[services]
