"""Asks Rucio where an input is stored.

Rucio calls a CMS block a "dataset", and a CMS dataset a "container".
"""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from plugins.data.rucio_client import Did, RucioClient
from plugins.data.web_errors import Malformed, NotFound
from worker.api import Refuse

T = TypeVar("T")


class RucioFile(msgspec.Struct):
    name: str
    bytes: int | None = None
    events: int | None = None


class _Child(Did, frozen=True):
    type: str


class _Replica(msgspec.Struct):
    rse: str
    state: str
    bytes: int | None = None


@dataclass(frozen=True)
class Copies:
    """The storage nodes that have a block."""

    disk: frozenset[str] = frozenset()
    incomplete: frozenset[str] = frozenset()
    """Disks that have a part of it."""
    tape: frozenset[str] = frozenset()
    """Tapes that have all of it."""
    size: int = 0


class Rucio(RucioClient):
    def copies(self, block: Did) -> Copies:
        replicas = self._rows("replicas", block, "datasets", _Replica, deep="True")
        # A _Temp node holds outputs that await their transfer, under names that jobs would not find.
        nodes = frozenset(replica.rse for replica in replicas if not replica.rse.endswith("_Temp"))
        complete = nodes & {replica.rse for replica in replicas if replica.state.upper() == "AVAILABLE"}
        tape = {node for node in nodes if "Tape" in node}
        size = max((replica.bytes or 0 for replica in replicas), default=0)
        return Copies(complete - tape, nodes - complete - tape, complete & tape, size)

    def blocks(self, container: Did) -> list[Did]:
        """Return the blocks in a container, at any depth. Given a block, return that block."""
        blocks, seen, waiting = set(), {container}, [container]
        while waiting:
            parent = waiting.pop()
            try:
                children = self._rows("dids", parent, "dids", _Child)
            except (NotFound, Malformed):
                raise Refuse(f"Rucio does not know {parent}.") from None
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
        return self.rows(f"{area}/{did.path}/{call}", kind, **query)
