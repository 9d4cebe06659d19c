"""The base class of all records, the versioned JSON in which they are stored, and read-only views of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NoReturn, TypeVar, cast

import msgspec
from msgspec.structs import replace as replace

from worker.errors import Fail

DAY = 86400
"""The seconds in a day."""

T = TypeVar("T")

ArtifactRef = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
"""The SHA-256 of an artifact's content."""

LumiRanges = dict[int, list[tuple[int, int]]]
"""Run number to (first, last) lumi sections, both ends included."""


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True):
    """A frozen record. Defaults are left out of stored JSON, so changing one is a change of format."""


@dataclass(frozen=True)
class Format:
    """The version in which a class is stored. A class past version 1 declares it as `_format`.

    Raise the version with any change, even a new field: an older release would drop that field unnoticed.
    """

    version: int = 1
    migrations: dict[int, Callable[[Any], Any]] = field(default_factory=dict)
    """For a version, the function that turns its parsed JSON into that of the next version.
    A version that only adds fields with defaults needs none."""

    def migrations_from(self, stored: int) -> list[Callable[[Any], Any]]:
        if stored > self.version:
            raise Fail(f"This was stored in format {stored} by a newer release; upgrade to read it.")
        return [
            self.migrations[number] for number in range(stored, self.version) if number in self.migrations
        ]


_FIRST_FORMAT = Format()


def format_of(kind: type) -> Format:
    return getattr(kind, "_format", _FIRST_FORMAT)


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
        try:
            body = msgspec.json.encode(migrate(msgspec.json.decode(body)))
        except (AttributeError, TypeError, KeyError) as error:
            raise msgspec.ValidationError(f"it is not in format {envelope.format}: {error}") from None
    return msgspec.json.decode(body, type=kind)


_PLAIN = frozenset((str, int, float, bool, type(None)))
_LONG = 100
"""Longer tuples hold names or jobs, and are left as they are: copying them would slow each step."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("What a plugin is given is read-only. Change a copy, and see `replace` in worker.api.")


class _Table(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return dict, (dict(self),)


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return list, (list(self),)


def read_only(value: T) -> T:
    """Return an equal value. Copies of its parts can be changed again."""
    return cast(T, _guarded(value))


def _guarded(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is dict:
        return _Table({key: _guarded(item) for key, item in value.items()})
    if kind is list:
        return _List(map(_guarded, value))
    if kind is tuple and 0 < len(value) <= _LONG:
        items = tuple(map(_guarded, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, msgspec.Struct):
        fields = zip(value.__struct_fields__, msgspec.structs.astuple(value), strict=True)
        changed = {
            name: new for name, old in fields if type(old) not in _PLAIN and (new := _guarded(old)) is not old
        }
        return msgspec.structs.replace(value, **changed) if changed else value
    return value
