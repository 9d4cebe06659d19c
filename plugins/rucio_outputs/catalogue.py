"""What we read and write in Rucio's catalogue. Each call takes many files, and may be repeated."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

import msgspec

from plugins.data.rucio_client import Did, ignoring, segment
from plugins.rucio_outputs.session import Session
from worker.api import OutputFile, Retry

FILES_PER_CALL = 500


class RucioFileState(msgspec.Struct):
    """A file as Rucio has it."""

    name: str
    bytes: int
    adler32: str | None = None
    states: dict[str, str] = {}
    """The state of its replica at each storage node."""
    parents: list[str] = []


class Rule(msgspec.Struct):
    id: str
    account: str
    rse_expression: str
    state: str
    error: str | None = None


def known_files(session: Session, lfns: Iterable[str], *, parents: bool = False) -> dict[str, RucioFileState]:
    options = {"all_states": True, "ignore_availability": True, "resolve_archives": False}
    known: dict[str, RucioFileState] = {}
    rest = iter(lfns)
    while some := list(islice(rest, FILES_PER_CALL)):
        body = {"dids": _dids(session, some), "resolve_parents": parents, **options}
        known |= {
            file.name: file for file in session.rucio.post_for_rows("replicas/list", body, RucioFileState)
        }
    return known


def temporary_url(session: Session, site: str, folder: str) -> str:
    """Return the URL from which Rucio reads a temporary folder.

    Rucio cannot turn an LFN into a URL for a `_Temp` node, so we ask it for the URL at the site's own node.
    """
    name, path = f"{session.scope}:{folder}/file", f"rses/{segment(site)}/lfns2pfns"
    url = session.rucio.get(path, dict[str, str], lfn=name, operation="third_party_copy_read").get(name, "")
    if not url.endswith(f"/{folder.rpartition('/')[2]}/file"):
        raise Retry(f"Rucio's URL for the temporary folder at {site} is not a CMS path: {url}.")
    return url.removesuffix("/file")


def add_copies(session: Session, site: str, files: Sequence[tuple[OutputFile, str]]) -> None:
    """Register files with their URLs. For a name that it knows, Rucio reports success and changes nothing."""
    for start in range(0, len(files), FILES_PER_CALL):
        copies = [
            {
                "scope": session.scope,
                "name": file.lfn,
                "bytes": file.size,
                "adler32": file.adler32,
                "pfn": url,
            }
            for file, url in files[start : start + FILES_PER_CALL]
        ]
        session.rucio.post("replicas/", {"rse": f"{site}_Temp", "files": copies})


def find_rule(session: Session, container: str, destination: str) -> Rule | None:
    with ignoring("DataIdentifierNotFound"):
        for rule in session.rucio.rows(f"dids/{_path(session, container)}/rules", Rule):
            if (rule.account, rule.rse_expression) == (session.rucio.account, destination):
                return rule
    return None


def make_rule(session: Session, container: str, destination: str) -> Rule:
    """Create the container, and the rule that copies it to `destination`."""
    with ignoring("DataIdentifierAlreadyExists"):
        session.rucio.post(f"dids/{_path(session, container)}", {"type": "CONTAINER"})
    rule = {"account": session.rucio.account, "copies": 1, "rse_expression": destination}
    with ignoring("DuplicateRule"):
        session.rucio.post("rules/", {"dids": _dids(session, [container]), **rule})
    if made := find_rule(session, container, destination):
        return made
    raise Retry(f"Rucio does not list the rule that it has made for {container}.")


def contents(session: Session, name: str) -> set[str]:
    return {child.name for child in session.rucio.rows(f"dids/{_path(session, name)}/dids", Did)}


def attach(session: Session, container: str, blocks: Mapping[str, Collection[str]]) -> None:
    """Put files into blocks, and those into their container."""
    if not blocks:
        return
    new = sorted(blocks.keys() - contents(session, container))
    for block in new:
        with ignoring("DataIdentifierAlreadyExists"):
            session.rucio.post(f"dids/{_path(session, block)}", {"type": "DATASET"})
    attachments = [
        {"scope": session.scope, "name": parent, "dids": _dids(session, children)}
        for parent, children in {container: new, **blocks}.items()
        if children
    ]
    session.rucio.post("dids/attachments", {"attachments": attachments, "ignore_duplicate": True})


def detach(session: Session, block: str, lfns: Collection[str]) -> None:
    session.rucio.delete(f"dids/{_path(session, block)}/dids", {"dids": _dids(session, lfns)})


def close(session: Session, block: str) -> None:
    with ignoring("UnsupportedOperation"):  # it is closed already
        session.rucio.put(f"dids/{_path(session, block)}/status", {"open": False})


def _path(session: Session, name: str) -> str:
    return Did(session.scope, name).path


def _dids(session: Session, names: Iterable[str]) -> list[Did]:
    return [Did(session.scope, name) for name in names]
