"""The clients of crabserver's REST interface and of its cache.

The cache holds S3 objects, which are reached through URLs that the `cache` API signs. No call is retried
here: callers come back later, so no process sleeps.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any
from weakref import WeakKeyDictionary

import httpx

from plugins.crabserver.settings import CrabserverSettings
from worker.api import (
    MB,
    Fail,
    Refuse,
    Retry,
    Services,
    Settings,
    SettingsError,
    connection_fault,
    https_client,
)

MAX_TEXT = 1100
MAX_WARNINGS = 11
_WORKER_NAME = re.compile(r"[A-Za-z0-9._-]{1,100}")

Parameters = dict[str, str | int | list[str]]


class Outage(Retry):
    """No answer, or one that says to come back later. A write may have been applied all the same."""


class UnclearServerError(Retry):
    """An error that may or may not pass. crabserver answers a database fault and a lack of rights with
    500."""


class Rejected(Fail):
    """crabserver will never accept this call, so repeating it is useless."""


class UnknownTask(Rejected):
    """crabserver has no row for this task."""


class Duplicate(Rejected):
    """crabserver already has a row with this key."""


@dataclass(frozen=True)
class Row:
    """Every column of a task, as text; None where it is NULL."""

    columns: dict[str, str | None]

    @property
    def status(self) -> str:
        return self.columns["tm_task_status"] or ""

    @property
    def command(self) -> str | None:
        return self.columns.get("tm_task_command")

    @property
    def warnings(self) -> list[str]:
        try:
            return list(ast.literal_eval(self.columns.get("tm_task_warnings") or "[]"))
        except (ValueError, TypeError, SyntaxError):
            return []  # The owner can write anything into any column.


def fit(text: str) -> str:
    """Return a warning or a failure, changed and cut so that crabserver and `crab` can handle it."""
    # The client looks for "HTTP/1." in all that curl prints, and would take it for the status line.
    text = text.replace("HTTP/1.", "HTTP 1.").encode(errors="replace").decode()
    note = " [cut; the rest is in the task's log]"
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - len(note)] + note


class Rest:
    def __init__(self, settings: Settings) -> None:
        if not _WORKER_NAME.fullmatch(settings.name):
            raise SettingsError(
                "Settings: crabserver wants a name of 1 to 100 letters, digits, '-', '.' or '_'."
            )
        old = settings.of(CrabserverSettings).old_worker
        if old is not None and (
            not _WORKER_NAME.fullmatch(old) or fnmatchcase(settings.name, old.replace("_", "?"))
        ):
            raise SettingsError(
                "Settings: crabserver.old_worker must be a TaskWorker's name that differs from our `name`. "
                "For crabserver, a '_' in it stands for any character."
            )
        if not settings.tls.certificate:
            raise SettingsError(
                "Settings: crabserver.url needs the service's certificate in tls.certificate."
            )
        self._url = str(settings.of(CrabserverSettings).url).rstrip("/")
        self._worker = settings.name
        self._months = settings.of(CrabserverSettings).months
        self._client = https_client(settings.tls, settings.of(CrabserverSettings).timeout_s)
        self._client.headers.update({"Accept": "application/json", "Cache-Control": "no-cache"})

    def get(self, api: str, **parameters: str | int) -> list[Any]:
        result: list[Any] = self._call("GET", api, parameters)["result"]
        return result

    def post(self, api: str, subresource: str, task: str, **parameters: str | int) -> None:
        self._call("POST", api, {"subresource": subresource, "workflow": task, **parameters})

    def write(self, verb: str, api: str, parameters: Parameters) -> None:
        self._call(verb, api, parameters)

    def claim(self, old: str, new: str, limit: int) -> None:
        """Give up to `limit` rows a new status and our name. This is crabserver's only atomic call."""
        moved: dict[str, str | int] = {
            "workername": self._worker,
            "getstatus": old,
            "status": new,
            "limit": limit,
        }
        self._call("POST", "workflowdb", {"subresource": "process", **moved})

    def assign(self, task: str, worker: str) -> None:
        """Give a row to a TaskWorker. Its status and command stay, so no user's command is overwritten."""
        self.post("task", "edit", task, column="tw_name", value=worker)

    def records(self, status: str, limit: int, worker: str | None = None) -> list[dict[str, Any]]:
        """Return our task records in a status, or those of another TaskWorker."""
        worker = worker or self._worker
        rows = self.get("workflowdb", workername=worker, getstatus=status, limit=limit, months=self._months)
        # crabserver takes the name as a LIKE pattern, in which "_" stands for any character.
        return [row for row in rows if row.get("tw_name") == worker]

    def row(self, task: str) -> Row:
        reply = self._call("GET", "task", {"subresource": "search", "workflow": task})
        values = (None if value == "None" else value for value in reply["result"])
        return Row(dict(zip(reply["desc"]["columns"], values, strict=True)))

    def _call(self, verb: str, api: str, parameters: Mapping[str, str | int | list[str]]) -> dict[str, Any]:
        call = f"{verb} {api} {parameters.get('subresource', '')}".strip()
        url = f"{self._url}/{api}"
        try:
            if verb == "GET":
                response = self._client.get(url, params=parameters)
            else:
                response = self._client.request(verb, url, data=parameters)
        except httpx.RequestError as error:
            raise Outage(f"crabserver does not answer {call}: {connection_fault(error)}") from None
        if response.status_code != 200:
            raise _error_for(call, response)
        try:
            reply: dict[str, Any] = response.json()
            if isinstance(reply["result"], list):
                return reply
        except (ValueError, KeyError, TypeError):
            pass
        raise Outage(f"The answer to {call} is not crabserver's JSON.")


def is_outage(response: httpx.Response) -> bool:
    """Whether crabserver, or a proxy before it, is busy or down. Its own errors have X-REST-Status."""
    signed = "X-REST-Status" in response.headers
    return response.status_code in (429, 502, 503, 504) or (response.status_code >= 500 and not signed)


def _error_for(call: str, response: httpx.Response) -> Retry | Fail:
    code = response.headers.get("X-REST-Status")
    detail = response.headers.get("X-Error-Info") or response.headers.get("X-Error-Detail", "")
    message = f"crabserver answers {call} with {response.status_code}: {detail or response.reason_phrase}"
    if detail.startswith("Impossible to find task") or (response.status_code, code) == (400, "303"):
        return UnknownTask(message)
    if (response.status_code, code) == (400, "305"):
        return Duplicate(message)
    if is_outage(response) or response.status_code == 408:
        return Outage(message)
    if response.status_code in (400, 406):
        return Rejected(message)
    # A wrong address or an unknown certificate stops every call alike, until an operator mends it.
    return UnclearServerError(message)


class CacheOutage(Outage):
    """The cache does not answer, or says to come back later."""

    WAIT_CODE = "crabserver_cache"
    """The `wait_code` of a step that waits for the cache to come back."""


class Cache:
    """Downloads sandboxes and uploads files. A signed URL is a secret, so no message shows one."""

    def __init__(self, rest: Rest, settings: Settings) -> None:
        self._rest = rest
        self._limit_mb = settings.limits.max_sandbox_mb
        self._client = https_client(
            settings.tls, settings.of(CrabserverSettings).timeout_s, identify=False, public=True
        )

    def fetch_sandbox(self, user: str, name: str, path: Path) -> None:
        [url] = self._rest.get(
            "cache", subresource="download", objecttype="sandbox", username=user, tarballname=name
        )
        with _reaching_the_cache(), self._client.stream("GET", url) as response:
            if response.status_code == 404:
                raise _missing(name)
            _check(response, "the download of the sandbox")
            if int(response.headers.get("Content-Length", 0)) > self._limit_mb * MB:
                raise sandbox_too_large(self._limit_mb)
            # Raw, since the sandbox is a gzip file whatever Content-Encoding it was stored with.
            _save(response.iter_raw(), path, self._limit_mb)

    def upload(self, task: str, object_type: str, content: IO[bytes]) -> None:
        url, fields = self._rest.get("cache", subresource="upload", objecttype=object_type, taskname=task)
        with _reaching_the_cache():
            response = self._client.post(url, data=fields, files={"file": (object_type, content)})
        _check(response, f"the upload of {object_type}")

    def check(self) -> None:
        """Test the cache by asking for a sandbox that does not exist. That writes nothing."""
        [url] = self._rest.get(
            "cache", subresource="download", objecttype="sandbox", tarballname="no-such.tgz"
        )
        with _reaching_the_cache():
            response = self._client.get(url)
        # For a missing object, S3 answers AccessDenied unless the caller may list the bucket.
        if response.status_code != 404 and "<Code>AccessDenied<" not in response.text:
            _check(response, "a download")


def copy_sandbox(cache_url: str, user: str, name: str, path: Path, limit_mb: int) -> None:
    """Read a sandbox straight from the cache's bucket or folder."""
    from worker.api import file_system  # fsspec is slow to import

    files, root = file_system(cache_url, "crabserver.cache_url")
    try:
        with files.open(f"{root}/{user}/sandboxes/{name}", "rb") as content:
            _save(iter(lambda: content.read(MB), b""), path, limit_mb)
    except FileNotFoundError:
        raise _missing(name) from None
    except Refuse:
        raise
    except Exception as error:  # each of fsspec's back ends has errors of its own
        raise Retry(f"crabserver's cache cannot be read: {type(error).__name__}: {error}") from None


def sandbox_too_large(limit_mb: int) -> Refuse:
    return Refuse(
        f"The sandbox is over the limit of {limit_mb} MB. "
        "Send fewer input files, or read the large ones from storage."
    )


def _missing(name: str) -> Refuse:
    return Refuse(f"The sandbox {name} is not in crabserver's cache. Submit the task again.")


def _save(chunks: Iterable[bytes], path: Path, limit_mb: int) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > limit_mb * MB:
                raise sandbox_too_large(limit_mb)


def _check(response: httpx.Response, what: str) -> None:
    answer = f"crabserver's cache answers {what} with {response.status_code}."
    if is_outage(response):
        raise CacheOutage(answer)
    if not response.is_success:
        raise UnclearServerError(answer)


@contextmanager
def _reaching_the_cache() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        raise CacheOutage(f"crabserver's cache does not answer: {connection_fault(error)}") from None


@dataclass(frozen=True)
class Clients:
    rest: Rest
    cache: Cache


_clients: "WeakKeyDictionary[Services, Clients]" = WeakKeyDictionary()


def clients_of(services: Services) -> Clients:
    """Return the process's clients. They are reused, because a TLS handshake costs more than most calls."""
    if services not in _clients:
        rest = Rest(services.settings)
        _clients[services] = Clients(rest, Cache(rest, services.settings))
    return _clients[services]
