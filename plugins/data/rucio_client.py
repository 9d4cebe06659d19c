"""Calls to Rucio's REST interface, as one account."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar
from urllib.parse import quote

import httpx
import msgspec

from plugins.data.web import Chunks, ErrorReply, NotAuthenticated, Reader, WebService, line_items
from plugins.settings import DataSettings
from worker.api import Retry, SettingsError

T = TypeVar("T")

_ONE_VALUE, _LINES = "application/json", "application/x-json-stream"


def segment(name: str) -> str:
    """Return a name as one part of a path."""
    return quote(name, safe="") if name.strip(".") else name.replace(".", "%2E")


class Did(msgspec.Struct, frozen=True, order=True):
    """Rucio's name for a file, block or container."""

    scope: str
    name: str

    def __str__(self) -> str:
        return f"{self.scope}:{self.name}"

    @property
    def path(self) -> str:
        return f"{segment(self.scope)}/{segment(self.name)}"


@contextmanager
def ignoring(*kinds: str) -> Iterator[None]:
    """Suppress Rucio's errors of these classes, such as "DuplicateRule"."""
    try:
        yield
    except ErrorReply as error:
        if error.kind not in kinds:
            raise


class RucioClient:
    """Logs in when it is created, and again when its token expires. Several threads may share it.

    Calls raise Retry or Fail. If Rucio sent an error, the exception is also an ErrorReply, whose `kind` is
    Rucio's ExceptionClass. A request is sent again if its connection breaks, so a caller that creates
    something must expect Rucio's error for a duplicate.
    """

    def __init__(self, client: httpx.Client, settings: DataSettings, account: str | None = None) -> None:
        if not settings.rucio_url:
            raise SettingsError("Settings: data.rucio_url is needed, as this task uses Rucio.")
        self.account = account or settings.rucio_account
        self._url = settings.rucio_url
        self._login = WebService(
            "Rucio",
            settings.rucio_auth_url or settings.rucio_url,
            client,
            settings.request_deadline_s,
            {"X-Rucio-Account": self.account},
        )
        self._lock = threading.Lock()
        self._token = self._new_token()

    def get(self, path: str, shape: type[T], /, **query: str) -> T:
        """GET a reply that is one JSON value."""
        return self._call("GET", path, query, lambda _, chunks: _decoded(chunks, shape))

    def rows(self, path: str, shape: type[T], /, **query: str) -> list[T]:
        """GET a reply that has one JSON value on each line."""
        return self._call("GET", path, query, lambda _, chunks: line_items(chunks, shape), accept=_LINES)

    def unbounded_rows(self, path: str, shape: type[T], /) -> list[T]:
        """Like `rows`, but accepts Infinity, which is not JSON. Rucio writes it for an unlimited quota."""

        def read(_: httpx.Headers, chunks: Chunks) -> list[T]:
            return [msgspec.convert(json.loads(line), shape) for line in b"".join(chunks).splitlines()]

        return self._call("GET", path, {}, read, accept=_LINES)

    def post(self, path: str, body: object) -> None:
        self._call("POST", path, {}, _drained, body)

    def post_for_rows(self, path: str, body: object, shape: type[T]) -> list[T]:
        return self._call("POST", path, {}, lambda _, chunks: line_items(chunks, shape), body, _LINES)

    def put(self, path: str, body: object) -> None:
        self._call("PUT", path, {}, _drained, body)

    def delete(self, path: str, body: object = None) -> None:
        # Rucio requires a JSON object as the body, even when the call has no arguments.
        self._call("DELETE", path, {}, _drained, body or {})

    def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        read: Reader[T],
        body: object = None,
        accept: str = _ONE_VALUE,
    ) -> T:
        def send(token: str) -> T:
            headers = {**self._login.headers, "X-Rucio-Auth-Token": token, "Accept": accept}
            web = replace(self._login, url=self._url, headers=headers)
            return web.exchange(path, query, read, method, msgspec.to_builtins(body))

        token = self._token
        try:
            return send(token)
        except NotAuthenticated:
            with self._lock:
                if self._token is token:  # Otherwise another thread has already logged in again.
                    self._token = self._new_token()
            return send(self._token)

    def _new_token(self) -> str:
        token = self._login.exchange("auth/x509", {}, lambda headers, _: headers.get("X-Rucio-Auth-Token"))
        if not token:
            raise Retry("Rucio's login gave no token.")
        return str(token)


def _decoded(chunks: Chunks, shape: type[T]) -> T:
    return msgspec.json.decode(b"".join(chunks), type=shape)


def _drained(_: httpx.Headers, chunks: Chunks) -> None:
    """Read to the end, so that the connection can be used again."""
    for _chunk in chunks:
        pass
