"""What an error reply of a CMS web service means, and its own words without the markup around them."""

import re
import time
from contextlib import suppress

import httpx
import msgspec

from worker.api import Fail, Retry, TaskWorkerError

_SEND_AGAIN = (502, 503, 504)
_MALFORMED = {"113", "114", "118", "InvalidObject", "ValueError"}
"""DBS's codes and Rucio's classes for a request that they will never take. DBS answers 400 to all faults."""


class Answered(TaskWorkerError):
    """An error that the service itself gave."""

    kind = ""
    """Rucio's ExceptionClass, or DBS's code."""
    words = ""


class Faulty(Answered, Retry):
    """Any error reply that may pass."""


class NotFound(Faulty):
    """HTTP 404. Only the caller knows whether the user named something that does not exist."""


class Hiccup(Faulty):
    """Worth sending once more, at once."""


class Throttled(Faulty):
    """HTTP 429. `pause_s` is how long the service asks us to wait."""

    def __init__(self, message: str, pause_s: float) -> None:
        super().__init__(message)
        self.pause_s = pause_s


class Denied(Answered, Fail):
    """The account that we are logged in to may not do this."""


class Malformed(Answered, Fail):
    """The service will never take this request. Only the caller knows whether the user is at fault."""


class Unrecognised(Answered, Fail):
    """The service does not know who we are: our certificate is at fault, or our token has run out."""


class _DbsCause(msgspec.Struct):
    code: int = 0
    message: str = ""
    reason: str = ""


class _DbsError(msgspec.Struct):
    error: _DbsCause
    message: str = ""


def error_for(who: str, reply: httpx.Response, body: bytes) -> Answered:
    code, words = _complaint(reply.headers, body)
    words = " ".join(words.split())[:300].rstrip(".")
    error = _classified(who, reply, code, words)
    error.kind, error.words = code, words
    return error


def _classified(who: str, reply: httpx.Response, code: str, words: str) -> Answered:
    status = reply.status_code
    answer = f"{who} answered {status} {reply.reason_phrase}".rstrip()
    if status in (401, 403):
        if code == "AccessDenied":
            lack = f"its account lacks a permission ({words})"
            return Denied(f"{answer}: this service is logged in, but {lack}.")
        if code == "UnsupportedOperation":  # such as deleting a locked rule
            return Denied(f"{answer}: {words}.")
        return Unrecognised(f"{answer}: it does not accept this service's certificate or account.")
    message = f"{answer}: {words}." if words else f"{answer}."
    if status == 429:
        return Throttled(message, _pause_asked_for(reply.headers))
    if status == 400 and code in _MALFORMED:
        return Malformed(message)
    return (NotFound if status == 404 else Hiccup if status in _SEND_AGAIN else Faulty)(message)


def _complaint(headers: httpx.Headers, body: bytes) -> tuple[str, str]:
    """Return the service's code for an error, and its words."""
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
    if (reset := headers.get("X-RateLimit-Reset", "")).isdecimal():  # DBS's limiter gives a time
        return max(float(reset) - time.time(), 0)
    return 0
