"""Finds the URL of an LFN at a storage site. Only the operator's settings and files name hosts."""

import difflib
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from worker.errors import Fail, Refuse, Retry, quoted
from worker.model.base import Frozen
from worker.model.request import LOCAL, TaskRequest
from worker.settings import Settings
from worker.settings.stageout import WEBDAV_SCHEMES, StageOutSettings

# The last two are PhEDEx's names, which old configurations still have.
_TAPE_ENDINGS = ("_Tape", "_MSS", "_Buffer")


class _Rule(Frozen, frozen=True):
    lfn: str
    pfn: str
    chain: str | None = None


class _Protocol(Frozen, frozen=True):
    protocol: str
    access: str = ""
    prefix: str | None = None
    rules: tuple[_Rule, ...] = ()


class _Volume(Frozen, frozen=True):
    """An entry of a site's storage.json."""

    rse: str | None = None
    protocols: tuple[_Protocol, ...] = ()
    type: str | None = None


def check_site(site: str, settings: StageOutSettings) -> None:
    if site in settings.rucio_only_sites:
        raise Refuse(
            f"storageSite {site} takes users' files only through Rucio. Set outLFNDirBase to a folder in "
            "/store/user/rucio/<login>/ or /store/group/rucio/<group>/, or choose another storageSite."
        )


def temporary_places(destination: str, lfn: str, settings: StageOutSettings) -> dict[str, tuple[str, str]]:
    """Return, by the site where a job runs, the storage site that it writes to and the URL of `lfn` there.

    The entry `*` is for all other sites.
    """
    volumes, broken = _read_siteconf(settings)
    for storage_site in settings.temporary_sites.values():
        if storage_site not in {*settings.endpoints, *volumes} and not storage_site.startswith(tuple(broken)):
            raise Fail(
                f"The setting stageout.temporary_sites names {storage_site}, which is neither in "
                "stageout.endpoints nor in stageout.siteconf."
            )
    urls = {}
    for site in {*settings.endpoints, *volumes}:
        if not _is_tape(site, volumes):
            with suppress(Refuse, Fail):  # such a site's jobs write elsewhere
                urls[site] = _url(site, lfn, volumes, settings)
    own = {name.removesuffix("_Disk"): name for name in sorted(urls, reverse=True)}
    storage_sites = {**own, "*": destination, **settings.temporary_sites}
    places = {
        site: (storage_site, urls[storage_site])
        for site, storage_site in sorted(storage_sites.items())
        if storage_site in urls
    }
    if not places:
        raise Fail("Jobs can write to the temporary storage of no site in the settings of [stageout].")
    return places


def folder_url(site: str, lfn: str, settings: StageOutSettings) -> str:
    if site in settings.endpoints and not _is_tape(site, {}):
        return _url(site, lfn, {}, settings)
    volumes, broken = _read_siteconf(settings)
    disks = [
        name
        for name in sorted({*settings.endpoints, *volumes})
        if not _is_tape(name, volumes) and name not in settings.rucio_only_sites
    ]
    if _is_tape(site, volumes):
        beside = [name for name in disks if name.split("_")[:3] == site.split("_")[:3]]
        example = f", such as {beside[0]}" if beside else ""
        raise Refuse(
            f"storageSite {quoted(site)} is a tape volume, and jobs write only to disk. "
            f"Choose a disk site where you have space{example}."
        )
    if site not in volumes:
        if problem := next((text for folder, text in broken.items() if site.startswith(folder)), None):
            raise Retry(problem)
        known = {name.lower(): name for name in disks}
        close = difflib.get_close_matches(site.lower(), known, n=1)
        hint = f"Did you mean {known[close[0]]}?" if close else f"Known: {', '.join(known.values())}."
        raise Refuse(f"storageSite {quoted(site)} is not a site that this TaskWorker can write to. {hint}")
    return _url(site, lfn, volumes, settings)


def _url(site: str, lfn: str, volumes: dict[str, _Volume], settings: StageOutSettings) -> str:
    if site in settings.endpoints:
        return re.sub("/$", "", settings.endpoints[site]) + lfn
    protocols = {entry.protocol: entry for entry in volumes[site].protocols}
    writable = settings.protocol in protocols and protocols[settings.protocol].access == "global-rw"
    url = _translate(f"{lfn}/", settings.protocol, protocols) if writable else None
    if url is None:
        raise Refuse(f"storageSite {site} does not let jobs write to {lfn} by {settings.protocol}.")
    if not settings.command and not url.startswith(WEBDAV_SCHEMES):
        raise Fail(f"{site} is reached at {url}, which needs the setting stageout.command.")
    return url.rstrip("/")


def _is_tape(site: str, volumes: dict[str, _Volume]) -> bool:
    declared = volumes.get(site, _Volume()).type or ""
    return declared.upper() == "TAPE" or site.endswith(_TAPE_ENDINGS)


def _read_siteconf(settings: StageOutSettings) -> tuple[dict[str, _Volume], dict[str, str]]:
    """Return the volumes by name, and the errors by site: one site's broken file must not stop the others."""
    if not settings.siteconf:
        return {}, {}
    volumes, broken = {}, {}
    for path in sorted(Path(settings.siteconf).glob("T*/storage.json")):
        try:
            listed = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=list[_Volume])
        except (OSError, ValueError, msgspec.DecodeError) as error:
            broken[path.parent.name] = f"The storage.json of {path.parent.name} cannot be read: {error}"
        else:
            volumes.update({volume.rse: volume for volume in listed if volume.rse})
    if not volumes and not broken:
        raise Retry("The folder that stageout.siteconf names has no site with a storage.json.")
    return volumes, broken


def _translate(name: str, protocol: str, protocols: dict[str, _Protocol]) -> str | None:
    """The first rule that matches wins. A rule with a `chain` is applied to the result of that protocol."""
    if protocol not in protocols:
        return None
    entry = protocols[protocol]
    if entry.prefix is not None:
        return entry.prefix + name
    others = {key: other for key, other in protocols.items() if key != protocol}
    for rule in entry.rules:
        subject = _translate(name, rule.chain, others) if rule.chain else name
        try:
            if subject and (found := re.match(rule.lfn, subject)):
                return found.expand(re.sub(r"\$(\d)", r"\\g<\1>", rule.pfn))
        except (re.error, IndexError) as error:
            raise Fail(
                f"The rule {quoted(rule.lfn)} in the site's storage.json is malformed: {error}."
            ) from None
    return None


def permitted_root(request: TaskRequest, settings: Settings) -> str | None:
    """Return the entry of stageout.folders that holds a task's folder, or None if any folder will do.

    Raise Refuse if there is none. This compares names, and opens nothing.
    """
    folder = request.output.folder
    if not folder or (settings.is_personal and request.origin == LOCAL):
        return None
    path, roots = PurePosixPath(folder.path), settings.stageout.folders_of(request.user.name)
    is_plain = ".." not in path.parts and folder.claim.isalnum()
    if is_plain and (root := next((root for root in roots if root in path.parents), None)):
        return str(root)
    allowed = f"only within {', '.join(map(str, roots))}" if roots else "in none (stageout.folders)"
    raise Refuse(
        f"storageSite {quoted(request.output.destination or '')} is a folder, and this shared service stores "
        f"outputs {allowed}. Name a storage site, or leave it out and use `taskworker getoutput`."
    )
