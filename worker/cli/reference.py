"""Describes typed records in Markdown, from the docstrings under their fields."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

_WORDS: dict[Any, str] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    object: "anything",
    Any: "anything",
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_ONLY_AGAINST_OVERFLOW = 2**31


def tables(record: type[Any], path: str, about: str, *, strict: bool = True) -> Iterator[str]:
    """Yield the text for a record's own keys, and then for the records inside it.

    If `strict`, a key without a string under it is a ValueError.
    """
    strings = field_strings(record)
    rows: list[str] = []
    inner: list[str] = []
    for field in msgspec.structs.fields(record):
        key, text = f"{path}.{field.encode_name}".lstrip("."), strings.get(field.name, "")
        if nested := _record_in(field.type):
            inner += tables(nested[0], key + nested[1], text, strict=strict)
        elif strict and not text:
            raise ValueError(f"{record.__name__}.{field.name} has no string under it")
        else:
            cells = (f"`{field.encode_name}`", _in_words(field.type), _default(field), _plain(text))
            rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    if rows:
        yield f"## `[{path}]`\n" if path else "## Top level\n"
        if about := " ".join(f"{record.__doc__ or ''} {about}".split()):
            yield f"{_plain(about)}\n"
        yield "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""])
    yield from inner


def strings_in(source: str) -> dict[str, str]:
    """Return the string under each assignment in a module, or in the class that `source` is."""
    body = ast.parse(source).body
    if len(body) == 1 and isinstance(body[0], ast.ClassDef):
        body = body[0].body
    return {
        ast.unparse(field.target if isinstance(field, ast.AnnAssign) else field.targets[0]): " ".join(
            text.split()
        )
        for field, below in pairwise(body)
        if isinstance(field, ast.AnnAssign | ast.Assign) and isinstance(below, ast.Expr)
        if isinstance(below.value, ast.Constant) and isinstance(text := below.value.value, str)
    }


def field_strings(record: type) -> dict[str, str]:
    strings: dict[str, str] = {}
    for base in reversed(record.__mro__):
        with suppress(OSError, TypeError):  # it has no source
            strings |= strings_in(textwrap.dedent(inspect.getsource(base)))
    return strings


def _record_in(kind: Any) -> tuple[type, str] | None:
    """Return the record that a key holds, and ".NAME" for each table of such records on the way."""
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return kind, ""
    for argument in get_args(kind):
        if found := _record_in(argument):
            return found[0], (".NAME" if get_origin(kind) is dict else "") + found[1]
    return None


def _in_words(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        limits = ((sign, getattr(arguments[1], name)) for name, sign in _BOUNDS.items())
        bounds = [f"{sign} {n}" for sign, n in limits if n is not None and n < _ONLY_AGAINST_OVERFLOW]
        return f"{_in_words(arguments[0])} {' and '.join(bounds)}".rstrip()
    if origin in (Union, UnionType):
        return " or ".join(_in_words(option) for option in arguments if option is not NoneType)
    if origin is Literal:
        return " or ".join(f"`{_toml(option)}`" for option in arguments)
    if origin is dict:
        return f"table of {_in_words(arguments[1])}"
    if origin in (tuple, list):
        return f"{'pair' if arguments[1:] == arguments[:1] else 'list'} of {_in_words(arguments[0])}"
    return "text" if isinstance(kind, type) and issubclass(kind, Enum) else _WORDS.get(kind, "anything")


def _default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return "" if value in (None, (), {}) else f"`{_toml(value)}`"


def _toml(value: object) -> str:
    return json.dumps(value, separators=(", ", " = "), default=str)


def _plain(text: str) -> str:
    """Keep Markdown from taking <host> for a tag or * for emphasis, outside code spans."""
    return re.sub(r"`[^`]*`|([<*])", lambda found: f"\\{found[1]}" if found[1] else found[0], text)
