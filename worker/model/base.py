"""The base of all records, and the envelope that versions the stored ones."""

from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from worker.model.formats import format_of

__all__ = ["DAY", "FORMAT", "ArtifactRef", "Frozen", "LumiRanges", "dump", "load", "replace"]

FORMAT = 1
"""The version of whatever worker.model.formats does not list."""
DAY = 86400
"""The seconds in a day."""

T = TypeVar("T")

ArtifactRef = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
"""The SHA-256 of an artifact's content."""

LumiRanges = dict[int, list[tuple[int, int]]]
"""Run number to (first, last) lumi sections, both ends included."""


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True):
    """A frozen record. Defaults are left out of stored JSON, so changing one is a change of format."""


class _Envelope(msgspec.Struct, Generic[T]):
    format: int
    body: T


def dump(value: object) -> bytes:
    """Return `value` as versioned JSON."""
    return msgspec.json.encode(_Envelope(format_of(type(value)).version, value))


def load(data: bytes, kind: type[T]) -> T:
    """Read what `dump` wrote."""
    envelope = msgspec.json.decode(data, type=_Envelope[msgspec.Raw])
    body: bytes | msgspec.Raw = envelope.body
    for migrate in format_of(kind).migrations_from(envelope.format):
        body = msgspec.json.encode(migrate(msgspec.json.decode(body)))
    return msgspec.json.decode(body, type=kind)
