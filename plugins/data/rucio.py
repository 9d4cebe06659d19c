"""The calls that we make to Rucio, in which a CMS block is a "dataset" and a CMS dataset a "container"."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from urllib.parse import quote

import httpx
import msgspec

from plugins.data.settings import DataSettings
from plugins.data.web import WebService, line_items
from plugins.data.web_errors import Malformed, NotFound, Unrecognised
from worker.api import Refuse, Retry, SettingsError

T = TypeVar("T")


class Did(msgspec.Struct, frozen=True, order=True):
    """Rucio's name for a file, block or container."""

    scope: str
    name: str


class RucioFile(msgspec.Struct):
    name: str
    bytes: int | None = None
    events: int | None = None


class _Child(Did, frozen=True):
    type: str


class _Replica(msgspec.Struct):
    rse: str
    state: str


@dataclass(frozen=True)
class Copies:
    """The storage nodes that have a block."""

    disk: frozenset[str] = frozenset()
    incomplete: frozenset[str] = frozenset()
    """Disks that have a part of it."""
    tape: frozenset[str] = frozenset()
    """Tapes that have all of it."""


class Rucio:
    """Logs in when it is made, and again when its token has run out. Several threads may use it."""

    def __init__(self, client: httpx.Client, settings: DataSettings) -> None:
        if not settings.rucio_url:
            raise SettingsError("Settings: data.rucio_url is needed to find where a dataset is.")
        self._url = settings.rucio_url
        self._login = WebService(
            "Rucio",
            settings.rucio_auth_url or settings.rucio_url,
            client,
            settings.request_deadline_s,
            {"X-Rucio-Account": settings.rucio_account},
        )
        self._lock = threading.Lock()
        self._web = self._logged_in()

    def copies(self, block: Did) -> Copies:
        replicas = self._rows("replicas", block, "datasets", _Replica, deep="True")
        # At a _Temp node, outputs wait for their transfer, under other names than jobs would ask for.
        nodes = frozenset(replica.rse for replica in replicas if not replica.rse.endswith("_Temp"))
        complete = nodes & {replica.rse for replica in replicas if replica.state.upper() == "AVAILABLE"}
        tape = {node for node in nodes if "Tape" in node}
        return Copies(complete - tape, nodes - complete - tape, complete & tape)

    def blocks(self, container: Did) -> list[Did]:
        """Return the blocks in a container, at any depth. A block stands for itself."""
        blocks, seen, waiting = set(), {container}, [container]
        while waiting:
            parent = waiting.pop()
            try:
                children = self._rows("dids", parent, "dids", _Child)
            except (NotFound, Malformed):
                raise Refuse(f"Rucio does not know {parent.scope}:{parent.name}.") from None
            for child in children:
                did = Did(child.scope, child.name)
                if child.type.upper() != "CONTAINER":
                    blocks.add(parent if child.type.upper() == "FILE" else did)
                elif did not in seen:
                    seen.add(did)
                    waiting.append(did)
        return sorted(blocks)

    def files(self, block: Did) -> list[RucioFile]:
        return self._rows("dids", block, "files", RucioFile)

    def _rows(self, area: str, did: Did, call: str, kind: type[T], **query: str) -> list[T]:
        path = f"{area}/{quote(did.scope, safe='')}/{quote(did.name, safe='')}/{call}"
        read, web = partial(line_items, kind=kind), self._web
        try:
            return web.get(path, query, read)
        except Unrecognised:
            with self._lock:
                if self._web is web:  # or else another thread has logged in meanwhile
                    self._web = self._logged_in()
            return self._web.get(path, query, read)

    def _logged_in(self) -> WebService:
        token = self._login.exchange("auth/x509", {}, lambda headers, _: headers.get("X-Rucio-Auth-Token"))
        if not token:
            raise Retry("Rucio's login gave no token.")
        headers = {**self._login.headers, "X-Rucio-Auth-Token": token, "Accept": "application/x-json-stream"}
        return replace(self._login, url=self._url, headers=headers)
