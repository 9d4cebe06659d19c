"""Tells from their names alone whether two inputs are one file, and whether a text is a file's name."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from worker.errors import Refuse

FILE_PREFIX = re.compile(r"file:(//(localhost)?(?=/))?")
LIST_ENDINGS = (".txt", ".list")
PATTERN = "is a pattern: name each file"
"""What `fault_of` says of a name with `*`, `?` or `[0-9]`."""

_PLAIN_LFN = re.compile(r"/store(?!/test/)(?:/[\w-][\w.-]*+)++", re.ASCII)
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)([^?#]*)(\?[^#]*)?(#.*)?", re.DOTALL)
_AT_ONE_SITE = re.compile(r"\A/store/test/xrootd/[^/]+/+(?=store/)")
_XROOTD = ("root", "roots", "xroot", "xroots")
_LFN, _LOCAL = "LFN", "local"


class Place(NamedTuple):
    server: str
    path: str


def place_of(name: str) -> Place:
    """A /store/ name is the same file at every XRootD server."""
    if _PLAIN_LFN.fullmatch(name):
        return Place(_LFN, name)
    server, path, rest, is_xrootd = _LOCAL, name, "", False
    if prefix := FILE_PREFIX.match(name):
        path = name[prefix.end() :]
    elif url := _URL.fullmatch(name):
        is_xrootd = url[1].lower() in _XROOTD
        server, path = f"{'root' if is_xrootd else url[1]}://{url[2]}".lower().removesuffix(":1094"), url[3]
        rest = ("" if is_xrootd else url[4] or "") + (url[5] or "")
    path = re.sub(r"\A/+", "/", posixpath.normpath(path))
    if path.startswith("/store/") and (is_xrootd or server == _LOCAL):
        return Place(_LFN, _AT_ONE_SITE.sub("/", path) + rest)
    return Place(server, path + rest)


def each_once(names: Iterable[str], what: str) -> tuple[list[str], list[str]]:
    """Return the first name of each file, and the names that repeat one.

    Raise Refuse if two names may or may not be one file, such as the same path at two servers.
    """
    first: dict[Place, str] = {}
    repeats = []
    for name in names:
        if (place := place_of(name)) in first:
            repeats.append(name)
        else:
            first[place] = name
    if any(place.server != _LFN for place in first):
        _refuse_lookalikes(first, what)
    return list(first.values()), repeats


def _refuse_lookalikes(names: dict[Place, str], what: str) -> None:
    by_ending: dict[str, Place] = {}
    for place in names:
        other = by_ending.setdefault(place.path[max(place.path.find("/store/"), 0) :], place)
        if other.server != place.server:
            raise _may_be_one(names[other], names[place], what)
        # A relative name is that of a copy in the job's folder.
        copy = Place(_LOCAL, posixpath.basename(place.path))
        if place.server == _LOCAL and place.path.startswith("/") and copy in names:
            raise _may_be_one(names[copy], names[place], what)


def _may_be_one(name: str, other: str, what: str) -> Refuse:
    return Refuse(
        f"{what} has {name} and {other}, which may be the same file. "
        "Remove one, or if they differ, give them to separate tasks."
    )


def fault_of(name: str, *, may_exist: bool = True) -> str | None:
    """Say why a text is not one file's name. A local file that `may_exist` can have any printable name."""
    if _PLAIN_LFN.fullmatch(name):
        return None
    if not name.strip():
        return "is blank"
    if name.splitlines() != [name]:
        return "has a line break, so it is more than one file's name"
    if not name.isprintable():
        return "has a tab or an invisible character"
    prefix = FILE_PREFIX.match(name)
    url = None if prefix else _URL.fullmatch(name)
    if may_exist and not (url or name.startswith("/store/")):
        return None
    path = url[3] if url else name[prefix.end() if prefix else 0 :]
    path = re.sub(r"\[[\w!-]+]", "?", path)
    if " " in name or re.search(r"""[,;'"\[\]]|\A#""", path):
        return "is more than one file's name: leave out other columns, quotes, commas and comments"
    if "*" in path or "?" in path:
        return PATTERN
    if not (posixpath.basename(path) or (url and url[4])):
        return "names a folder or a server, and no file"
    return None
