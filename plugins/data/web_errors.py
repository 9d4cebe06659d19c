"""Turns an error reply of DBS, Rucio or CRIC into an exception with the server's own message."""

import re
import time
from contextlib import suppress

import httpx
import msgspec

from worker.api import Fail, Retry, TaskWorkerError

_SEND_AGAIN = (502, 503, 504)
_MALFORMED = {"113", "114", "118", "InvalidObject", "ValueError"}
"""DBS's codes and Rucio's classes for a malformed request. The status does not tell: DBS always sends 400."""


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
