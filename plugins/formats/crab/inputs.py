"""Finds the files that a task file names."""

import glob
import os
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from lzma import LZMAError
from pathlib import Path

from plugins.data.local import check_catalog
from plugins.formats.crab.schema import CrabFile
from worker.api import (
    MB,
    Artifacts,
    LumiRanges,
    Mistakes,
    Refuse,
    check_json,
    quoted,
    read_text,
    read_utf8,
    some_of,
)
from worker.api import lumis as lumi_sets

MAX_CATALOG_MB = 500
MAX_MEMBERS_COMPARED = 100_000
DOWNLOAD_TIMEOUT_S = 30
WRAPPERS_PREFIX = ".crab_"


@dataclass(frozen=True)
class Folders:
    """Where relative paths are looked for, in order."""

    places: tuple[Path, ...]

    def find(self, name: str) -> Path:
        """Return the path in the first folder that has it. If none has, return the path in the first."""
        paths = [place / name for place in self.places]
        return next(filter(os.path.exists, paths), paths[0])

    def matches(self, pattern: str) -> list[Path]:
        if pattern.strip() and os.path.exists(path := self.find(pattern)):
            return [path]
        for place in self.places:
            if "\0" not in pattern and (names := glob.glob(pattern, root_dir=place)):
                return [place / name for name in sorted(names)]
        return []


def named_files(config: CrabFile, folders: Folders, mistakes: Mistakes) -> dict[str, Path]:
    """Return the script and the input files, by their names in the job's folder."""
    job = config.job_type
    named = [("JobType.scriptExe", job.scriptExe)] if job.scriptExe else []
    named += [("JobType.inputFiles", name.removeprefix("file:")) for name in dict.fromkeys(job.inputFiles)]
    files: dict[str, Path] = {}
    for field, name in named:
        paths = folders.matches(name)
        if not paths:
            mistakes.add(
                f"{field} names {quoted(name)}, but {folders.find(name)} does not exist."
                + " As in CRAB, neither ~ nor $ is expanded." * (name.startswith("~") or "$" in name)
            )
        elif field == "JobType.scriptExe" and not folders.find(name).is_file():
            mistakes.add(f"{field} names {quoted(name)}, which is not a file.")
        for path in paths:
            base = Path(os.path.abspath(path)).name
            if base.startswith(WRAPPERS_PREFIX):
                mistakes.add(
                    f"{field} names {quoted(name)}, but names like {WRAPPERS_PREFIX}* are the job wrapper's."
                )
            elif not os.path.exists(path):
                mistakes.add(f"{field} names {path}, a symlink that leads nowhere.")
            elif not files.setdefault(base, path).samefile(path):
                mistakes.add(
                    f"{field} names two files called {base}, and both would land in the job's folder."
                )
    return files


def clashes(named: Mapping[str, Path], area: Mapping[str, Path], pset: Path | None) -> Iterator[str]:
    """Warn where two files would have the same name in the job's folder, once tar files are unpacked."""
    for name in named.keys() & area.keys():
        if not (pset and named[name].samefile(pset)):
            yield f"The input file {name} is not sent: jobs get the one that is made from JobType.psetName."
    holder: dict[str, str] = {}
    for archive, path in sorted(named.items()):
        members = _members(path) if ".t" in archive and path.is_file() else set()
        if hidden := {name for name in members if _is_sent(name, named) or name in area}:
            yield f"{archive} holds {some_of(hidden)}, which the task also sends. Jobs get the task's copy."
        for other in sorted({holder[name] for name in members - hidden if name in holder}):
            both = {name for name in members - hidden if holder.get(name) == other}
            yield f"{other} and {archive} both hold {some_of(both)}. Jobs keep only one copy."
        holder |= dict.fromkeys(members, archive)


def _is_sent(member: str, named: Mapping[str, Path]) -> bool:
    top, _, below = member.partition("/")
    return top in named and os.path.exists(named[top] / below)


def _members(path: Path) -> set[str]:
    with suppress(tarfile.TarError, zlib.error, LZMAError, EOFError, OSError), tarfile.open(path) as tar:
        return {os.path.normpath(m.name) for m in islice(tar, MAX_MEMBERS_COMPARED) if not m.isdir()}
    return set()


def catalog(config: CrabFile, folders: Folders, artifacts: Artifacts) -> str | None:
    if not config.data.catalog:
        return None
    content = read_utf8(folders.find(config.data.catalog), "Data.catalog", MAX_CATALOG_MB)
    if not content or content.isspace():
        raise Refuse(f"Data.catalog {config.data.catalog} is empty.", "no_jobs")
    check_catalog(content)
    return artifacts.put(content)


def lumi_mask(config: CrabFile, folders: Folders, limit_mb: int) -> LumiRanges | None:
    name = (config.data.lumiMask or "").strip()
    if not name:
        return None
    is_remote = name.lower().startswith(("http://", "https://"))
    text = (
        _download(name, limit_mb) if is_remote else read_text(folders.find(name), "Data.lumiMask", limit_mb)
    )
    if not text.strip():
        raise Refuse(f"Data.lumiMask {name} is empty, so it selects nothing.", "no_jobs")
    check_json(text, "Data.lumiMask")
    return lumi_sets.parse_mask(text, "Data.lumiMask")


def _download(url: str, limit_mb: int) -> str:
    import httpx

    body = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=DOWNLOAD_TIMEOUT_S) as reply:
            if reply.status_code != 200:
                raise httpx.HTTPError(f"the server answers {reply.status_code} {reply.reason_phrase}")
            for block in reply.iter_bytes():
                body += block
                if len(body) > limit_mb * MB:
                    raise httpx.HTTPError(f"it is larger than the limit of {limit_mb} MB")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise Refuse(f"Data.lumiMask cannot be fetched: {error}. Download it, and name the copy.") from None
    return body.decode(errors="replace")
