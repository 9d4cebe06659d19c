"""Turns what people type into typed records, with messages that name the field at fault."""

import difflib
import re
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from worker.errors import Refuse

T = TypeVar("T")
MB = 1024 * 1024
"""The bytes in a megabyte, as limits count them."""


def read_text(path: Path, what: str, limit_mb: int) -> str:
    """Return a user's text file, without a byte-order mark and with plain line ends."""
    try:
        if not path.is_file():
            raise Refuse(f"{what} {path} {'is not a file' if path.exists() else 'does not exist'}.")
        if path.stat().st_size > limit_mb * MB:
            raise Refuse(f"{what} {path} is larger than the limit of {limit_mb} MB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refuse(f"{what} {path} is not UTF-8 text; save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise Refuse(f"{what} {path} cannot be read: {error}.") from None


def convert(data: object, kind: type[T]) -> T:
    """Return parsed TOML or JSON as `kind`. Keys may be in any letter case."""
    try:
        return msgspec.convert(match_keys(data, kind), kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        problem = re.sub(r"`(\w+)( \| null)?`", lambda m: _TYPE_WORDS.get(m[1], m[1]), problem)
        raise Refuse(f"{place.rstrip('`')}: {problem}." if place else f"{problem}.") from None


_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a decimal number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def fields_of(kind: Any) -> dict[str, Any]:
    """Return the keys of a record type with their types; nothing for other types."""
    for option in (kind, *(get_args(kind) if type(None) in get_args(kind) else ())):
        if isinstance(option, type) and issubclass(option, msgspec.Struct):
            return {field.encode_name: field.type for field in msgspec.structs.fields(option)}
    return {}


def match_keys(data: object, kind: Any, place: str = "") -> object:
    """Return `data` with its keys spelt as `kind` spells them."""
    if isinstance(data, list) and get_origin(kind) in (list, tuple):
        return [match_keys(item, get_args(kind)[0], place) for item in data]
    if isinstance(data, float) and data.is_integer() and abs(data) < 2**53 and kind not in (Any, object):
        return int(data)  # people write a million events as 1e6
    if not isinstance(data, dict):
        return data
    if get_origin(kind) is dict:
        return {key: match_keys(item, get_args(kind)[1], f"{place}{key}.") for key, item in data.items()}
    fields = fields_of(kind)
    if not fields:
        return data
    spelling = {name.lower(): name for name in fields}
    matched = {}
    for key, value in data.items():
        name = spelling.get(key.lower())
        if name is None:
            raise Refuse(f"Unknown key {place}{key}. {_hint(key, fields, place)}")
        if name in matched:
            raise Refuse(f"{place}{name} is given twice, in different letter case.")
        matched[name] = match_keys(value, fields[name], f"{place}{name}.")
    return matched


def _hint(key: str, fields: dict[str, Any], place: str) -> str:
    nested = {inner.lower(): f"{name}.{inner}" for name, kind in fields.items() for inner in fields_of(kind)}
    known = nested | {name.lower(): name for name in fields}
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f"Did you mean {place}{known[close[0]]}?"
    return f"Known here: {', '.join(fields)}."
