"""Finds the input files that the names and patterns of Data.excludeFiles stand for."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate

from worker.errors import Refuse, quoted
from worker.model.dataset import some_of
from worker.model.file_names import LIST_ENDINGS, place_of

MAX_PATTERNS = 100
"""Each pattern is tried on every file."""


def files_fitting(entries: Sequence[str], files: Iterable[str], what: str) -> dict[str, list[str]]:
    """Return the files that each entry excludes. Refuse a name that fits several, and an unread list."""
    by_base: dict[str, dict[str, str]] = defaultdict(dict)
    for name in files if entries else ():
        path = place_of(name).path
        by_base[posixpath.basename(path)][name] = path
    found, patterns = {}, 0
    for entry in entries:
        path = place_of(entry).path
        found[entry] = _named(path, by_base.get(posixpath.basename(path), {}))
        if len(found[entry]) > 1:
            raise Refuse(
                f"In {what}, {quoted(entry, 200)} fits {some_of(found[entry], 3)}. Give the full name."
            )
        if not found[entry] and re.search(r"[*?[]|/\Z", entry):
            if (patterns := patterns + 1) > MAX_PATTERNS:
                raise Refuse(f"{what} is over the limit of {MAX_PATTERNS} patterns.")
            found[entry] = _matching(path + "/*" * entry.endswith("/"), by_base)
        if entry.lower().endswith(LIST_ENDINGS) and not any(
            base.lower().endswith(LIST_ENDINGS) for base in by_base
        ):
            raise Refuse(f"In {what}, {quoted(entry, 200)} does not exist, or is not a list of files' names.")
    return found


def _named(wanted: str, paths: Mapping[str, str]) -> list[str]:
    """A relative name is the end of a file's path, and so is a /store/ name under a site's prefix."""

    def ends(path: str, ending: str) -> bool:
        may_be_an_end = ending.startswith("/store/") or not ending.startswith("/")
        return may_be_an_end and path.endswith("/" + ending.removeprefix("/"))

    same = [name for name, path in paths.items() if path == wanted]
    return same or [name for name, path in paths.items() if ends(path, wanted) or ends(wanted, path)]


def _matching(pattern: str, by_base: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A pattern without a slash is for base names only, or `*old*` would also fit all files in /gold."""
    if "/" not in pattern:
        fits = re.compile(translate(pattern)).match
        return [name for base, paths in by_base.items() if fits(base) for name in paths]
    start = "*" if pattern.startswith("/store/") else "" if pattern.startswith("/") else "*/"
    fits = re.compile(translate(start + pattern)).match
    paths = (item for paths in by_base.values() for item in paths.items())
    return [name for name, path in paths if fits("/" + path.removeprefix("/"))]
