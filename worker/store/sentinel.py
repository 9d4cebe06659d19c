"""A Redis behind Sentinel: its URL, and what the Sentinels say of it."""

import copy
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

from redis import RedisError
from redis.sentinel import Sentinel

from worker.errors import SettingsError

FORM = "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/MASTER_NAME/0"
DEFAULT_PORT = 26379
TIMEOUT_S = 2
"""How long one Sentinel may take, before the next is asked."""

_URL = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    r"(?P<hosts>[^/?#@]+)/(?P<master>[\w.-]+)(?:/(?P<db>[0-9]{1,5})?)?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(r"(?:([\w.-]+)|\[([0-9a-fA-F:]+)\])(?::([0-9]{1,5}))?")
_LOGIN_OPTIONS = ("sentinel_username", "sentinel_password")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")

Address = tuple[str, int]


@dataclass(frozen=True)
class SentinelUrl:
    sentinels: tuple[Address, ...]
    master_name: str
    db: int
    tls: dict[str, str] | None
    """redis-py's options, for the Sentinels and the servers alike."""
    login: dict[str, str] = field(repr=False)
    sentinel_login: dict[str, str] = field(repr=False)

    @property
    def server_options(self) -> dict[str, Any]:
        return {"db": self.db, **self.login, **self._tls_options}

    @property
    def sentinel_options(self) -> dict[str, Any]:
        timeouts = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
        return {**timeouts, **self.sentinel_login, **self._tls_options}

    @property
    def _tls_options(self) -> dict[str, Any]:
        return {} if self.tls is None else {"ssl": True, **self.tls}


def sentinel_url(url: str | None) -> SentinelUrl | None:
    """Return None for the URL of a single server. No error quotes the URL, which holds passwords."""
    if not url or "sentinel" not in url.partition(":")[0].lower():
        return None
    parts = _URL.fullmatch(url)
    hosts = [_HOST.fullmatch(host) for host in parts["hosts"].split(",")] if parts else []
    sentinels = tuple((host[1] or host[2], int(host[3] or DEFAULT_PORT)) for host in hosts if host)
    if not parts or len(sentinels) < len(hosts) or not all(0 < port < 65536 for _, port in sentinels):
        raise SettingsError(
            f"Settings: for Sentinel, redis_url must read {FORM}, or the same with rediss. "
            "Percent-encode the passwords."
        )
    options = dict(parse_qsl((parts["query"] or "").replace("+", "%2B"), keep_blank_values=True))
    encrypted = parts["scheme"] == "rediss"
    if not options.keys() <= {*_LOGIN_OPTIONS, *(_TLS_OPTIONS if encrypted else ())}:
        raise SettingsError(
            f"Settings: for Sentinel, redis_url takes only the options {' and '.join(_LOGIN_OPTIONS)}, "
            f"and with rediss also {', '.join(_TLS_OPTIONS)}. Percent-encode the passwords."
        )
    login = {"username": parts["user"], "password": parts["password"]}
    tls = {name: options[name] for name in _TLS_OPTIONS if name in options}
    return SentinelUrl(
        sentinels=tuple(dict.fromkeys(sentinels)),
        master_name=parts["master"],
        db=int(parts["db"] or 0),
        tls={"ssl_cert_reqs": "required", **tls} if encrypted else None,
        login={name: unquote(value) for name, value in login.items() if value},
        sentinel_login={n.removeprefix("sentinel_"): options[n] for n in _LOGIN_OPTIONS if options.get(n)},
    )


def spelt(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class SharedSentinels(Sentinel):
    """redis-py moves the Sentinel that has answered to the front, by a swap in its list.

    Two threads that swap at once can drop a Sentinel from the list for good, so each works on a copy.
    """

    def discover_master(self, service_name: str) -> Any:
        own: Any = copy.copy(self)
        own.sentinels = list(self.sentinels)
        master = Sentinel.discover_master(own, service_name)
        self.sentinels: list[Any] = own.sentinels
        return master


@dataclass(frozen=True)
class SentinelReply:
    """What one Sentinel says."""

    sentinel: Address
    error: RedisError | None = None
    master: Address | None = None
    """None while it considers the master down, or is replacing it."""
    replicas: int = 0
    """The replicas that it sees following the master."""
    sentinels: int = 0
    """The Sentinels that it knows of, itself included."""


def sentinel_replies(redis: Any, last: Container[Address] = ()) -> Iterator[SentinelReply]:
    """Ask the Sentinels of a client that goes through them, one by one."""
    pool = redis.connection_pool
    sentinels = {_address(sentinel): sentinel for sentinel in list(pool.sentinel_manager.sentinels)}
    for address in sorted(sentinels, key=lambda address: address in last):
        yield _ask(sentinels[address], address, pool.service_name)


def _address(sentinel: Any) -> Address:
    options = sentinel.connection_pool.connection_kwargs
    return options["host"], options["port"]


def _ask(sentinel: Any, address: Address, master_name: str) -> SentinelReply:
    try:
        master = sentinel.sentinel_masters().get(master_name)
        if master is None:
            return SentinelReply(address, RedisError(f"It watches no master named {master_name}."))
        replicas = sentinel.sentinel_slaves(master_name)
    except RedisError as error:
        return SentinelReply(address, error)
    settled = not (master["is_sdown"] or master["is_odown"] or "failover_in_progress" in master["flags"])
    return SentinelReply(
        address,
        master=(master["ip"], master["port"]) if settled else None,
        replicas=sum(not one["is_sdown"] and one["master-link-status"] == "ok" for one in replicas),
        sentinels=master["num-other-sentinels"] + 1,
    )
