"""The calls that we make to Rucio, in which a CMS block is a "dataset" and a CMS dataset a "container"."""

from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import quote

import httpx
import msgspec

from plugins.data.web import NotFound, WebService, line_items
from worker.errors import Refuse, Retry, SettingsError
from worker.settings.data import DataSettings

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


class Rucio:
    """Logs in when it is made. A token lasts an hour, so each look-up makes its own."""

    def __init__(self, client: httpx.Client, settings: DataSettings) -> None:
        if not settings.rucio_url:
            raise SettingsError("Settings: data.rucio_url is needed to find where a dataset is.")
        account = {"X-Rucio-Account": settings.rucio_account}
        login = WebService(
            "Rucio",
            settings.rucio_auth_url or settings.rucio_url,
            client,
            settings.request_deadline_s,
            account,
        )
        token = login.exchange("auth/x509", {}, lambda headers, _: headers.get("X-Rucio-Auth-Token"))
        if not token:
            raise Retry("Rucio's login gave no token.")
        headers = {**account, "X-Rucio-Auth-Token": token, "Accept": "application/x-json-stream"}
        self._web = replace(login, url=settings.rucio_url, headers=headers)

    def copies(self, block: Did) -> Copies:
        replicas = self._rows("replicas", block, "datasets", _Replica, deep="True")
        nodes = {replica.rse for replica in replicas}
        complete = frozenset(replica.rse for replica in replicas if replica.state.upper() == "AVAILABLE")
        tape = frozenset(node for node in nodes if "Tape" in node)
        return Copies(complete - tape, frozenset(nodes - complete - tape), tape)

    def blocks(self, container: Did) -> list[Did]:
        """Return the blocks in a container, at any depth. A block stands for itself."""
        blocks, seen, waiting = set(), {container}, [container]
        while waiting:
            parent = waiting.pop()
            try:
                children = self._rows("dids", parent, "dids", _Child)
            except NotFound:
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
        return self._web.get(path, query, lambda chunks: line_items(chunks, kind))
