"""Records are frozen, but their dicts and lists are not. This makes those read-only for plugins."""

from typing import Any, NoReturn, TypeVar, cast

import msgspec

T = TypeVar("T")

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
