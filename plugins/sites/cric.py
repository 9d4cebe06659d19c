"""Sites from CRIC, and the global blacklist. Copies on disk carry them through outages and restarts."""

import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import structlog

from plugins.data.web import Chunks, WebService, list_items
from worker.contracts.sites import SiteCatalog
from worker.errors import Fail, Retry, SettingsError
from worker.https import https_client
from worker.model.base import Frozen, dump, load
from worker.services import Services
from worker.settings import Settings

Pairs = list[tuple[str, str]]

log = structlog.get_logger()


class CricSites(SiteCatalog):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        cric = self.settings.cric
        if not cric.url:
            raise SettingsError('Settings: sites.catalog = "cric" needs cric.url.')

        def table(preset: str, *columns: str) -> _KeptList:
            url = f"{cric.url}".rstrip("/") + f"/api/cms/site/query/?json&preset={preset}&rcsite_state=ANY"
            return _KeptList(
                "CRIC", url, lambda body: _columns(body, *columns), cric.refresh_s, self.settings
            )

        self._names = table("site-names", "alias", "type")
        self._readers = table("data-processing", "phedex_name", "psn_name")
        self._usability = None
        if cric.blacklist_url:
            self._usability = _KeptList(
                "The global blacklist",
                cric.blacklist_url,
                _usability,
                cric.blacklist_refresh_s,
                self.settings,
                public=True,
            )

    def processing_sites(self) -> frozenset[str]:
        return frozenset(name for name, kind in self._names.get() if kind == "psn")

    def storage_map(self) -> Mapping[str, Sequence[str]]:
        readers: dict[str, list[str]] = {}
        for node, site in sorted(set(self._readers.get())):
            readers.setdefault(node, []).append(site)
        return readers

    def banned_sites(self) -> frozenset[str]:
        try:
            sites = self._usability.get() if self._usability else []
        except (Retry, Fail):
            return frozenset()  # As in CRAB, a list that has never been seen bans nothing.
        return frozenset(name for name, value in sites if value == "not_usable")


class _Description(msgspec.Struct):
    columns: list[str]


class _Table(msgspec.Struct):
    desc: _Description
    result: list[list[object]]


class _Usability(msgspec.Struct):
    name: str
    value: str | None = None


def _columns(body: Chunks, left: str, right: str) -> Pairs:
    table = msgspec.json.decode(b"".join(body), type=_Table)
    rows = (dict(zip(table.desc.columns, row, strict=True)) for row in table.result)
    pairs = [(str(row[left]), str(row[right])) for row in rows if row.get(left) and row.get(right)]
    if not pairs:
        raise ValueError(f"it has no rows with {left} and {right}")
    return pairs


def _usability(body: Chunks) -> Pairs:
    return [(site.name, site.value or "") for site in list_items(body, _Usability)]


class _Copy(Frozen, frozen=True):
    fetched: float
    pairs: Pairs


class _KeptList:
    """A downloaded list. The processes of one host share its copy."""

    def __init__(
        self,
        name: str,
        url: str,
        read: Callable[[Chunks], Pairs],
        refresh_s: float,
        settings: Settings,
        *,
        public: bool = False,
    ) -> None:
        self._name, self._url, self._read = name, url, read
        self._refresh_s, self._settings, self._public = refresh_s, settings, public
        self._path = (
            settings.home_path / "cache" / f"sites-{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"
        )
        self._lock = threading.Lock()
        self._copy: _Copy | None = None
        self._failure: Retry | Fail | None = None
        self._failed_at = 0.0

    def get(self) -> Pairs:
        with self._lock:
            if self._stale():
                self._copy = _stored(self._path) or self._copy
            resting = self._failure and time.monotonic() - self._failed_at < self._settings.cric.retry_s
            if self._stale() and not resting:
                self._refresh()
            if self._copy is None:
                assert self._failure
                raise self._failure.with_traceback(None)
            return self._copy.pairs

    def _stale(self) -> bool:
        return self._copy is None or not 0 <= time.time() - self._copy.fetched < self._refresh_s

    def _refresh(self) -> None:
        deadline = self._settings.cric.request_deadline_s
        try:
            with https_client(self._settings.tls, deadline, public=self._public) as client:
                pairs = WebService(self._name, self._url, client, deadline).get("", {}, self._read)
        except (Retry, Fail) as error:
            self._failure, self._failed_at = error, time.monotonic()
            log.warning("site list not refreshed", error=str(error), has_old_copy=self._copy is not None)
            return
        self._copy, self._failure = _Copy(time.time(), pairs), None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as partial:
                partial.write(dump(self._copy))
            os.replace(partial.name, self._path)
        except OSError as error:
            log.warning("site list not saved", error=str(error))


def _stored(path: Path) -> _Copy | None:
    try:
        return load(path.read_bytes(), _Copy)
    except (OSError, ValueError, Fail):
        return None
