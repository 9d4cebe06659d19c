"""Requests to DBS, Rucio and CRIC: streamed, with a deadline, and with errors that say who is at fault.

`finding` checks one of these services for `taskworker doctor`.
"""

import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import httpx
import ijson
import msgspec

from worker.api import (
    Fail,
    Finding,
    Retry,
    Settings,
    SettingsError,
    TaskWorkerError,
    Verdict,
    connection_fault,
    https_client,
)

_SEND_AGAIN = (502, 503, 504)
_MALFORMED = {"113", "114", "118", "InvalidObject", "ValueError"}
"""DBS's codes and Rucio's classes for a malformed request. The status does not tell: DBS always sends 400."""

T = TypeVar("T")
R = TypeVar("R")
Chunks = Iterator[bytes]
Reader = Callable[[httpx.Headers, Chunks], T]

_THROTTLED_PAUSES_S = (0.1, 0.4, 1, 2, 4, 8)
_LONGEST_PAUSE_S = 30
"""The most that one call sleeps in all. After that it raises, so that the step frees its process."""
_ERROR_BYTES = 1 << 16

_CHECK_TIMEOUT_S = 20


class ErrorReply(TaskWorkerError):
    """The server answered with an error."""

    kind = ""
    """Rucio's ExceptionClass, or DBS's code."""
    words = ""
    """The server's own message."""


class TransientReply(ErrorReply, Retry):
    """An error that may go away if the step is retried."""


class NotFound(TransientReply):
    """HTTP 404. Only the caller knows whether the user named something that does not exist."""


class RequestDropped(TransientReply):
    """A dropped connection, or HTTP 502 to 504. The request is sent once more, without a pause."""


class Throttled(TransientReply):
    """HTTP 429. `pause_s` is how long the service asks us to wait."""

    def __init__(self, message: str, pause_s: float) -> None:
        super().__init__(message)
        self.pause_s = pause_s


class Denied(ErrorReply, Fail):
    """The account that we are logged in to may not do this."""


class Malformed(ErrorReply, Fail):
    """The server calls the request malformed. Only the caller knows whether the user is at fault."""


class NotAuthenticated(ErrorReply, Fail):
    """The server does not accept our certificate, or our token has expired."""


class _DbsCause(msgspec.Struct):
    code: int = 0
    message: str = ""
    reason: str = ""


class _DbsError(msgspec.Struct):
    error: _DbsCause
    message: str = ""


def one_line(text: str) -> str:
    """Shorten a server's message so that it fits into one of our sentences."""
    return " ".join(text.split())[:300].rstrip(".")


def error_for(who: str, reply: httpx.Response, body: bytes) -> ErrorReply:
    code, words = _complaint(reply.headers, body)
    words = one_line(words)
    error = _classified(who, reply, code, words)
    error.kind, error.words = code, words
    return error


def _classified(who: str, reply: httpx.Response, code: str, words: str) -> ErrorReply:
    status = reply.status_code
    answer = f"{who} answered {status} {reply.reason_phrase}".rstrip()
    if status in (401, 403):
        if code == "AccessDenied":
            lack = f"its account lacks a permission ({words})"
            return Denied(f"{answer}: this service is logged in, but {lack}.")
        if code == "UnsupportedOperation":  # such as deleting a locked rule
            return Denied(f"{answer}: {words}.")
        return NotAuthenticated(f"{answer}: it does not accept this service's certificate or account.")
    message = f"{answer}: {words}." if words else f"{answer}."
    if status == 429:
        return Throttled(message, _pause_asked_for(reply.headers))
    if status == 400 and code in _MALFORMED:
        return Malformed(message)
    return (NotFound if status == 404 else RequestDropped if status in _SEND_AGAIN else TransientReply)(
        message
    )


def _complaint(headers: httpx.Headers, body: bytes) -> tuple[str, str]:
    """Return the server's error code and its message."""
    if kind := headers.get("ExceptionClass"):
        return kind, headers.get("ExceptionMessage") or kind
    with suppress(ValueError):
        [record] = msgspec.json.decode(body, type=list[_DbsError])
        cause = record.error
        # DBS wraps errors in each other, and prints the inner ones into `reason`.
        innermost = re.findall(r"Message: (.+)", cause.reason)[-1:] or [cause.message or record.message]
        return str(cause.code), innermost[0]
    text = body.decode(errors="replace").strip()
    return "", "" if text.startswith(("<", "[", "{")) else text


def _pause_asked_for(headers: httpx.Headers) -> float:
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return float(seconds)
    if (reset := headers.get("X-RateLimit-Reset", "")).isdecimal():  # DBS sends a Unix time
        return max(float(reset) - time.time(), 0)
    return 0


@dataclass(frozen=True)
class WebService:
    name: str
    url: str
    client: httpx.Client
    deadline_s: float
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def get(self, path: str, query: Mapping[str, str], read: Callable[[Chunks], T]) -> T:
        """GET `path`, and pass the body to `read` as it arrives."""
        return self.exchange(path, query, lambda _, chunks: read(chunks))

    def exchange(
        self, path: str, query: Mapping[str, str], read: Reader[T], method: str = "GET", body: object = None
    ) -> T:
        """Send a request, with `body` as JSON, and return what `read` makes of the reply.

        The request is repeated after a dropped connection or a rate limit, so the server may get it twice.
        A lookup makes thousands of requests, and should not start again because one of them failed.
        """
        pauses, drops = iter(_THROTTLED_PAUSES_S), 0
        patience_s = min(self.deadline_s, _LONGEST_PAUSE_S)
        while True:
            try:
                return self._once(path, query, read, method, body)
            except RequestDropped:
                drops += 1
                if drops > 1:
                    raise
            except Throttled as error:
                # The pause is random, so that threads which were throttled together do not retry together.
                pause_s = error.pause_s + next(pauses, math.inf) * random.uniform(1, 1.5)
                patience_s -= pause_s
                if patience_s < 0:
                    raise
                time.sleep(pause_s)

    def _once(self, path: str, query: Mapping[str, str], read: Reader[T], method: str, body: object) -> T:
        url = httpx.URL(f"{self.url.rstrip('/')}/{path}" if path else self.url)
        url = url.copy_merge_params(query) if query else url
        who = f"{self.name} ({url.host}{url.path[:200]})"
        deadline = time.monotonic() + self.deadline_s
        try:
            with self.client.stream(
                method, url, json=body, headers=self.headers, timeout=self.deadline_s
            ) as reply:
                if reply.status_code not in (200, 201):
                    raise error_for(who, reply, _error_body(_until(deadline, reply)))
                return read(reply.headers, _until(deadline, reply))
        except httpx.TimeoutException:
            raise Retry(f"{who} did not answer within {self.deadline_s:g} s.") from None
        except httpx.RequestError as error:
            raise RequestDropped(f"The connection to {who} failed: {connection_fault(error)}") from None
        except (ValueError, ijson.JSONError) as error:
            problem = str(error).partition("\n")[0][:200]
            raise Retry(f"{who} gave a reply that cannot be used: {problem}") from None


def _error_body(chunks: Chunks) -> bytes:
    body = b""
    for chunk in chunks:
        body += chunk
        if len(body) >= _ERROR_BYTES:
            break
    return body[:_ERROR_BYTES]


def _until(deadline: float, reply: httpx.Response) -> Chunks:
    """Yield the body until the deadline. httpx's timeout covers each read, but not the whole reply."""
    for chunk in reply.iter_bytes():
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("past the deadline")
        yield chunk


def list_items(chunks: Chunks, kind: type[T]) -> Iterator[T]:
    """Yield the items of a JSON list. A list that is cut short, or followed by anything, is an error."""
    parsed = ijson.sendable_list()
    parser = ijson.items_coro(parsed, "item", use_float=True)
    start = b""
    for chunk in chunks:
        start = start or chunk.lstrip()[:1]
        if start not in b"[":
            break
        parser.send(chunk)
        yield from msgspec.convert(list(parsed), list[kind])  # type: ignore[valid-type]
        parsed.clear()
    if start != b"[":
        raise ValueError("it is not a JSON list" if start else "it is empty")
    parser.close()


def line_items(chunks: Chunks, kind: type[T]) -> list[T]:
    """Return the items of a reply that has one JSON value on each line."""
    decoder = msgspec.json.Decoder(kind)
    items, rest = [], b""
    for chunk in chunks:
        lines, _, rest = (rest + chunk).rpartition(b"\n")
        items += decoder.decode_lines(lines)
    return items + decoder.decode_lines(rest)


def for_each(work: Callable[[T], R], subjects: Sequence[T], at_once: int) -> dict[T, R]:
    """Call `work` for each subject, `at_once` at a time. The first error cancels the calls not yet begun."""
    with ThreadPoolExecutor(at_once) as pool:
        futures = [pool.submit(work, subject) for subject in subjects]
        wait(futures, return_when=FIRST_EXCEPTION)
        pool.shutdown(cancel_futures=True)
    # Calls start in order, so the loop meets the failed one before any that was cancelled.
    return {subject: future.result() for subject, future in zip(subjects, futures, strict=True)}


@dataclass(frozen=True)
class Endpoint:
    check: str
    setting: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    public: bool = False


def finding(endpoint: Endpoint, settings: Settings) -> Finding:
    """Check for `taskworker doctor` that a service answers, with the workers' TLS settings."""
    authorities = "tls.ca or the system" if endpoint.public else "tls.ca"
    remedy = f"Check {endpoint.setting}, that {authorities} has the server's authority, and tls.certificate."
    try:
        with (
            https_client(settings.tls, _CHECK_TIMEOUT_S, public=endpoint.public) as client,
            client.stream("GET", endpoint.url, headers=endpoint.headers) as reply,
        ):
            if reply.status_code == 200:
                return Finding(endpoint.check, Verdict.OK, f"{reply.url.host} answers.")
            problem = f"It answers {reply.status_code} {reply.reason_phrase}."
    except httpx.RequestError as error:
        problem = f"It does not answer: {connection_fault(error)}"
    except (SettingsError, httpx.InvalidURL) as error:
        problem = str(error)
    return Finding(endpoint.check, Verdict.FAILED, problem, remedy)
