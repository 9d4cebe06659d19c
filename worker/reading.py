"""Turns what people type into typed records, with messages that name the field at fault."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import decode_source
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from worker.errors import Refuse

T = TypeVar("T")
MB = 1024 * 1024
"""The bytes in a megabyte, as limits count them."""

MAX_DEPTH = 20
"""The levels of brackets that a user's file may have."""
MAX_VALUES = 2_000_000
"""The values that a user's file may hold."""
MAX_TOML_KEYS = 100_000
MAX_WORD = 1000

# These also match a string that is never closed. Otherwise the search would restart at every later quote.
_JSON_TEXT = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_LONG_WORD = re.compile(rf"(?<![\w+-])[\w+-]{{{MAX_WORD + 1}}}")
_DEEP_KEY = re.compile(rf"\.(?:[\w \t-]*+\.){{{MAX_DEPTH - 1}}}")
_DECIMAL_AS_A_VALUE = re.compile(r"\.[0-9][0-9_eE+:Zz-]*+(?=[ \t]*+(?:[,}]|\r?$))", re.MULTILINE)
_NESTING = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NO_BRACKETS = bytes(set(range(256)) - set(_NESTING))


def read_text(path: Path, what: str, limit_mb: int) -> str:
    """Return a user's text file, without a byte-order mark and with plain line ends."""
    with _reading(path, what, limit_mb):
        if path.suffix.lower() == ".py":  # It may declare another encoding.
            return decode_source(path.read_bytes())
        return path.read_text(encoding="utf-8-sig")


def read_utf8(path: Path, what: str, limit_mb: int) -> bytes:
    """Like `read_text`, but return the bytes unchanged. For a file too large to hold in memory twice."""
    with _reading(path, what, limit_mb):
        with path.open(encoding="utf-8") as text:
            while text.read(MB):
                pass
        return path.read_bytes()


@contextmanager
def _reading(path: Path, what: str, limit_mb: int) -> Iterator[None]:
    try:
        if not path.is_file():
            raise Refuse(f"{what} {path} {'is not a file' if path.exists() else 'does not exist'}.")
        if path.stat().st_size > limit_mb * MB:
            raise Refuse(f"{what} {path} is larger than the limit of {limit_mb} MB.")
        yield
    except (UnicodeDecodeError, SyntaxError):
        raise Refuse(f"{what} {path} is not UTF-8 text; save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise Refuse(f"{what} {path} cannot be read: {error}.") from None


def check_json(text: str, what: str) -> None:
    """Refuse JSON that would cost far more memory than its size suggests. Call it before any parser."""
    _checked_outline(text, _JSON_TEXT, what)


def check_toml(text: str, what: str) -> None:
    """Like `check_json`, and limit the keys too: tomllib needs a kilobyte or more for each part of a key."""
    outline = _checked_outline(text, _TOML_TEXT, what)
    if _DEEP_KEY.search(outline):
        raise Refuse(f"{what} is over the limit of {MAX_DEPTH} parts in a dotted key.")
    decimals = sum(1 for _ in islice(_DECIMAL_AS_A_VALUE.finditer(outline), MAX_VALUES))
    if sum(map(outline.count, "=[.")) - decimals > MAX_TOML_KEYS:
        raise Refuse(f"{what} is over the limit of {MAX_TOML_KEYS} keys, tables and lists.")


def _checked_outline(text: str, quoted: re.Pattern[str], what: str) -> str:
    """Return `text` with a letter in place of each string or comment."""
    outline, strings = quoted.subn("s", text, count=MAX_VALUES + 1)
    if max(strings, sum(map(outline.count, ",[{"))) > MAX_VALUES:
        raise Refuse(f"{what} is over the limit of {MAX_VALUES} values.")
    brackets = outline.encode(errors="replace").translate(None, _NO_BRACKETS)
    if max(accumulate(map(_NESTING.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise Refuse(f"{what} is over the limit of {MAX_DEPTH} levels of brackets.")
    if _LONG_WORD.search(outline):
        raise Refuse(
            f"{what} is over the limit of {MAX_WORD} characters in a number or a name without quotes."
        )
    return outline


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
            raise Refuse(f"Unknown key {place}{key[:100]}. {_hint(key[:100], fields, place)}")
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
