"""Sites from CRIC, and the global blacklist. Both are cached on disk, to survive outages and restarts."""

import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from plugins.data.web import Chunks, Endpoint, WebService, finding, list_items
from plugins.settings import CricSettings
from worker.api import (
    Fail,
    Finding,
    Frozen,
    LastGood,
    Retry,
    Services,
    Settings,
    SettingsError,
    SiteCatalog,
    dump,
    get_logger,
    https_client,
    load,
)

Pairs = list[tuple[str, str]]


class CricSites(SiteCatalog):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        cric = self.settings.of(CricSettings)
        if not cric.url:
            raise SettingsError('Settings: sites.catalog = "cric" needs cric.url.')

        def table(preset: str, *columns: str) -> _CachedList:
            url = f"{cric.url}".rstrip("/") + f"/api/cms/site/query/?json&preset={preset}&rcsite_state=ANY"
            return _CachedList(
                "CRIC", url, lambda body: _columns(body, *columns), cric.refresh_s, self.settings
            )

        self._names = table("site-names", "alias", "type")
        self._readers = table("data-processing", "phedex_name", "psn_name")
        self._usability = None
        if cric.blacklist_url:
            self._usability = _CachedList(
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
            return frozenset()  # As in CRAB, no site is banned if the list has never been downloaded.
        return frozenset(name for name, value in sites if value == "not_usable")

    def findings(self) -> Iterator[Finding]:
        cric = self.settings.of(CricSettings)
        names = f"{cric.url}".rstrip("/") + "/api/cms/site/query/?json&preset=site-names"
        yield finding(Endpoint("cric", "cric.url", names), self.settings)
        if cric.blacklist_url:
            yield finding(
                Endpoint("blacklist", "cric.blacklist_url", cric.blacklist_url, public=True), self.settings
            )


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


class _CachedList:
    """A downloaded list, cached in a file that the processes of one host share."""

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
        self._cache: LastGood[Pairs] = LastGood(settings.of(CricSettings).retry_s, (Retry, Fail))

    def get(self) -> Pairs:
        with self._lock:
            if not self._cache.is_fresh(self._url, self._refresh_s) and (copy := _stored(self._path)):
                self._cache.remember(self._url, copy.pairs, copy.fetched)
            answer, failure = self._cache.get(self._url, self._download, self._refresh_s)
            if answer is None:
                assert failure
                raise failure.with_traceback(None)
            return answer.value

    def _download(self) -> Pairs:
        deadline = self._settings.of(CricSettings).request_deadline_s
        try:
            with https_client(self._settings.tls, deadline, public=self._public) as client:
                pairs = WebService(self._name, self._url, client, deadline).get("", {}, self._read)
        except (Retry, Fail) as error:
            has_old_copy = bool(self._cache.answers)
            get_logger().warning("site list not refreshed", error=str(error), has_old_copy=has_old_copy)
            raise
        _store(self._path, _Copy(time.time(), pairs))
        return pairs


def _store(path: Path, copy: _Copy) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(dump(copy))
        os.replace(partial.name, path)
    except OSError as error:
        get_logger().warning("site list not saved", error=str(error))


def _stored(path: Path) -> _Copy | None:
    try:
        return load(path.read_bytes(), _Copy)
    except (OSError, ValueError, Fail):
        return None
