"""Reads and writes Rucio's catalogue as the owner of a task's outputs. Every call is safe to repeat."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import httpx
import msgspec

from plugins.data.rucio_client import Did, RucioClient, ignoring, segment
from plugins.data.rules import Rule
from plugins.data.web import NotAuthenticated
from plugins.rucio_outputs.names import is_transfer_container, owner_of
from plugins.settings import DataSettings
from worker.api import (
    CREDENTIALS,
    DAY,
    Frozen,
    OutputFile,
    Record,
    Refuse,
    Retry,
    Services,
    Settings,
    TaskRequest,
    https_client,
    replace,
)

FILES_PER_CALL = 500

ARTIFACT = "rucio_rules"
"""The name of the artifact in which OutputRules notes the rules that it has made."""


@dataclass(frozen=True)
class Session:
    rucio: RucioClient
    scope: str
    http: httpx.Client
    """A client that authenticates with the user's proxy."""


def is_set_up(settings: Settings) -> bool:
    return bool(settings.of(DataSettings).rucio_url) and settings.stageout.has_storage


@contextmanager
def session_for(services: Services, request: TaskRequest) -> Iterator[Session]:
    """Log in with the user's own proxy, so that Rucio decides whether they may use a group's account."""
    settings, user = services.settings, request.user
    data, owner = settings.of(DataSettings), owner_of(request)
    proxy = services.plugin(CREDENTIALS, settings.credentials.plugin).renew(user).proxy
    if proxy is None:
        raise Refuse(
            f"Transfers by Rucio need a proxy of {user.name}, and this TaskWorker has none. Choose an "
            f"outLFNDirBase outside the rucio area, or write to {settings.contact}.",
            "no_proxy",
        )
    with https_client(
        replace(settings.tls, certificate=str(proxy), key=None), data.request_deadline_s
    ) as http:
        try:
            rucio = RucioClient(http, data, owner.account)
        except NotAuthenticated:
            raise Refuse(
                f"Rucio does not let {user.name} use the account {owner.account}, to which outLFNDirBase "
                "belongs. Ask that account's manager to add your certificate, or choose another folder.",
                "cannot_write",
            ) from None
        yield Session(rucio, owner.scope, http)


class RucioFileState(msgspec.Struct):
    """A file as Rucio has it."""

    name: str
    bytes: int
    adler32: str | None = None
    states: dict[str, str] = {}
    """The state of its replica at each storage node."""
    parents: list[str] = []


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


def ask_for_rule(session: Session, container: str, destination: str, settings: Settings) -> None:
    """Ask for a rule that lasts, and only if that is denied for one that expires, and the outputs with it.

    CMS's policy demands a lifetime of a person's account, but not of a group's, and forbids one on tape.
    """
    rule = {"account": session.rucio.account, "copies": 1, "rse_expression": destination}
    rule["dids"] = _dids(session, [container])
    with ignoring("AccessDenied"):
        return session.rucio.post("rules/", rule)
    # The first job's files must not go while the task can still run others.
    days = max(settings.stageout.rule_days, settings.limits.lifetime_days)
    session.rucio.post("rules/", {**rule, "lifetime": math.ceil(days * DAY)})


def make_rule(session: Session, container: str, destination: str, settings: Settings) -> Rule:
    """Create the container, and the rule that copies it to `destination`."""
    with ignoring("DataIdentifierAlreadyExists"):
        session.rucio.post(f"dids/{_path(session, container)}", {"type": "CONTAINER"})
    with ignoring("DuplicateRule"):
        ask_for_rule(session, container, destination, settings)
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


class Noted(Frozen, frozen=True):
    rule: str
    round: int
    """The latest round whose jobs have used the rule."""


def noted_rules(services: Services, record: Record) -> dict[str, Noted]:
    """Return the rule that was made for each of the task's containers."""
    ref = record.artifacts.get(ARTIFACT)
    return services.artifacts.of(record.name).load(ref, dict[str, Noted]) if ref else {}


class OutputRules:
    """The rules for a task's outputs. An artifact of the task lists them, so that none is made twice."""

    def __init__(self, services: Services, session: Session, task: str, destination: str) -> None:
        self._services, self._session, self._task, self._destination = services, session, task, destination
        self._noted = noted_rules(services, services.store.require(task))

    def of(self, container: str, round_: int) -> Rule | None:
        """Return the container's rule, and create it for a round's first files.

        Returns None if somebody has deleted the rule since. Only a later round creates it again.
        """
        rule = find_rule(self._session, container, self._destination)
        if container in self._noted and self._noted[container].round >= round_:
            return rule
        rule = rule or make_rule(self._session, container, self._destination, self._services.settings)
        self._note(container, Noted(rule.id, round_), rule.ends)
        return rule

    def _note(self, container: str, noted: Noted, ends: float) -> None:
        former = self._noted[container].rule if container in self._noted else None
        self._noted[container] = noted
        ref = self._services.artifacts.of(self._task).save(self._noted)
        event = f"The Rucio rule {noted.rule} keeps {self._session.scope}:{container} at {self._destination}."

        def change(record: Record) -> Record:
            limited = {id_: end for id_, end in record.output_rules.items() if id_ != former}
            if is_transfer_container(container) and math.isfinite(ends):  # Its rule keeps every file.
                limited[noted.rule] = ends
            record = replace(record, artifacts={**record.artifacts, ARTIFACT: ref}, output_rules=limited)
            return record if former == noted.rule else record.with_event(event)

        self._services.store.update(self._task, change)
