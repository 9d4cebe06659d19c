"""Writes docs/settings.md and docs/task-keys.md from the typed models: `python -m tests.reference_pages`."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from enum import Enum
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from plugins.formats.crab_schema import CrabFile
from worker.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"
COMMAND = "python -m tests.reference_pages"

SETTINGS_HEAD = f"""\
# Settings

Settings come from the TOML file that `TASKWORKER_CONFIG` names, and from variables, which override the file.
`TASKWORKER_LIMITS__MAX_JOBS=50` sets `max_jobs` in `[limits]`; a value other than text is written as JSON.
Keys may be in any letter case, and an unknown key is an error. A key that ends in `_s` is in seconds.

Workers read the settings when they start. There is a
[commented example](../config/production/taskworker.toml), and `taskworker doctor` checks yours.

This page is generated from `worker/settings/` by `{COMMAND}`.
"""

TASK_KEYS_HEAD = f"""\
# The keys of a task file

A [task file](task-files.md) is a `crabConfig.py`, or TOML or JSON with the same keys, in any letter case.
`taskworker plan FILE` checks one without any server.

This page is generated from `plugins/formats/crab_schema.py` by `{COMMAND}`.
"""

_WORDS = {str: "text", int: "integer", float: "number", bool: "boolean", object: "anything", Any: "anything"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_ONLY_AGAINST_OVERFLOW = 2**31


def pages() -> dict[Path, str]:
    return {
        DOCS / "settings.md": "\n".join([SETTINGS_HEAD, *tables(Settings, "", "")]),
        DOCS / "task-keys.md": "\n".join([TASK_KEYS_HEAD, *tables(CrabFile, "", "")]),
    }


def tables(record: type, path: str, about: str) -> Iterator[str]:
    """Yield the text for a record's own keys, and then for the records inside it."""
    strings = _field_strings(record)
    rows, inner = [], []
    for field in msgspec.structs.fields(record):
        key, text = f"{path}.{field.encode_name}".lstrip("."), strings.get(field.name, "")
        if nested := _record_in(field.type):
            inner += tables(nested[0], key + nested[1], text)
        elif not text:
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


def _field_strings(record: type) -> dict[str, str]:
    body = ast.parse(inspect.cleandoc("\n" + inspect.getsource(record))).body[0].body
    return {
        field.target.id: " ".join(below.value.value.split())
        for field, below in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _record_in(kind: Any) -> tuple[type, str] | None:
    """Return the record that a key holds, and what comes between that key and the record's own."""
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
    return "text" if isinstance(kind, type) and issubclass(kind, Enum) else _WORDS[kind]


def _default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return "" if value in (None, (), {}) else f"`{_toml(value)}`"


def _toml(value: object) -> str:
    return json.dumps(value, separators=(", ", " = "))


def _plain(text: str) -> str:
    """Keep Markdown from taking <host> for a tag or * for emphasis, outside code spans."""
    return re.sub(r"`[^`]*`|([<*])", lambda found: f"\\{found[1]}" if found[1] else found[0], text)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
