"""Asks Rucio where an input is stored, and decides from which storage nodes jobs may read each block.

Rucio calls a CMS block a "dataset", and a CMS dataset a "container".
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from plugins.data.rucio_client import Did, RucioClient
from plugins.data.web import Malformed, NotFound
from worker.api import Refuse, some_of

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


Storage = dict[str, frozenset[str]]
"""The storage nodes of each block."""
OR_PARTIAL_DATASET = ", or set Data.partialDataset = true to run on what is on disk"


def only_on_tape(copies: Mapping[str, Copies], ignored: Collection[str]) -> list[str]:
    return [block for block, held in copies.items() if held.tape and not held.disk.difference(ignored)]


def tape_sentence(name: str, copies: Mapping[str, Copies], taped: Collection[str]) -> str:
    tapes = some_of({node for block in taped for node in copies[block].tape})
    return f"{len(taped)} of {len(copies)} block(s) of {name} are complete only on tape, at {tapes}"


def on_disk(
    name: str, copies: Mapping[str, Copies], ignored: Collection[str], *, partial: bool
) -> tuple[Storage, list[str]]:
    """Return each block's nodes, and warnings. A block that is complete only on tape refuses the task.

    With `partial`, its incomplete copies on disk are read instead.
    """
    storage = {block: held.disk.difference(ignored) for block, held in copies.items()}
    lacking = {block: copies[block] for block, nodes in storage.items() if not nodes}
    parts = {
        block: nodes for block, held in lacking.items() if (nodes := held.incomplete.difference(ignored))
    }
    taped = only_on_tape(copies, ignored)
    warnings = []
    if closed := {node for held in lacking.values() for node in held.disk}:
        warnings.append(f"Jobs cannot read from {some_of(closed)}.")
    if coming := parts.keys() - taped:
        places = some_of({node for block in coming for node in parts[block]})
        warnings.append(f"{len(coming)} block(s) of {name} are still on their way to {places}.")
    if not taped:
        return storage, warnings

    parts = {block: parts[block] for block in taped if block in parts}
    where = tape_sentence(name, copies, taped)
    any_complete = any(storage.values())
    if not (partial and (any_complete or parts)):
        other_way = OR_PARTIAL_DATASET if any_complete or parts else ""
        raise Refuse(
            f"{where}: {some_of(taped, 3)}. Have them recalled with a Rucio rule{other_way}.", "on_tape"
        )
    warnings.append(f"{where}. As Data.partialDataset is set, only what is on disk is read.")
    if parts:
        warnings.append(
            f"{len(parts)} block(s) are only partly on disk, so some jobs may not find their files: "
            f"{some_of(parts, 3)}."
        )
    return storage | parts, warnings
