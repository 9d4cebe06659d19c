"""Reads text files that list the names of files, one on each line, as `dasgoclient` prints them."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from worker.errors import Refuse, quoted
from worker.model.file_names import FILE_PREFIX, LIST_ENDINGS, PATTERN, fault_of
from worker.reading import MAX_VALUES, read_text

MAX_LIST_MB = 20
_BYTES_EXAMINED = 8192
_DATA = re.compile(r"\.root\b|^/store/", re.IGNORECASE)

Find = Callable[[str], Path]
"""Says where a name that may be relative leads."""


def name_in(line: str) -> str:
    """Strip the line end and the byte-order mark that a user's readlines() leaves in a list item."""
    return line.removeprefix("\ufeff").strip()


def lines_of(path: Path, what: str) -> list[str]:
    """Return all lines, so that a message can give a line's number."""
    lines = read_text(path, what, MAX_LIST_MB).split("\n", MAX_VALUES)
    if len(lines) > MAX_VALUES:
        raise Refuse(f"{what} {path} is over the limit of {MAX_VALUES} lines.")
    return lines


def list_named(name: str, find: Find) -> Path | None:
    """Return the list that a name stands for. A text file can also be data, so its first lines decide.

    A damaged list must be taken for a list too, so that it is refused: half of its lines are enough.
    """
    if FILE_PREFIX.match(name) or not name.lower().endswith(LIST_ENDINGS):
        return None
    if os.path.isfile(path := find(os.path.expanduser(name))):
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="ignore") as file:
            head = file.read(_BYTES_EXAMINED).replace("\0", "")  # UTF-16 has a NUL beside each letter
            lines = [line for line in map(str.strip, head.splitlines()) if line and line[0] != "#"]
            names = [line for line in lines if _DATA.search(line) or os.path.isfile(find(line))]
            return path if 2 * len(names) >= len(lines) else None
    return None


def exclusions(items: Iterable[str], find: Find, what: str) -> tuple[str, ...]:
    """Return the names and patterns of files to leave out, with each list replaced by its lines."""
    found = []
    for item in filter(None, map(name_in, items)):
        path = list_named(item, find)
        for number, name in enumerate(map(name_in, lines_of(path, what)) if path else [item], 1):
            fault = name and fault_of(name.rstrip("/"), may_exist=os.path.exists(find(name)))
            if fault and fault != PATTERN:
                place = f"{what} {path}, line {number}" if path else what
                raise Refuse(f"{place}: {quoted(name, 200)} {fault}.")
            if name.startswith(("~", "../")):
                name = os.path.abspath(find(os.path.expanduser(name))) + "/" * name.endswith("/")
            found.append(name)
    return tuple(dict.fromkeys(filter(None, found)))
