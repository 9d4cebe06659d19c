"""crabserver's REST interface. No call is retried here: callers come back later, so no process sleeps."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from plugins.crabserver.settings import CrabserverSettings
from worker.api import Fail, Retry, Settings, SettingsError, connection_fault, https_client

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

    def records(self, status: str, limit: int) -> list[dict[str, Any]]:
        """Return our task records in a status."""
        rows = self.get(
            "workflowdb", workername=self._worker, getstatus=status, limit=limit, months=self._months
        )
        # crabserver takes the name as a LIKE pattern, in which "_" stands for any character.
        return [row for row in rows if row.get("tw_name") == self._worker]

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
