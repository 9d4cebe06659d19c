"""Decides from which storage nodes jobs may read each block."""

from collections.abc import Collection, Mapping

from plugins.data.rucio import Copies
from worker.api import Refuse, some_of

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
