"""One HTTP request and its reply.

A server may redirect or refuse at any moment of an upload, and http.client cannot listen while it sends.
"""

import contextlib
import http.client
import io
import re
import select
import shutil
import socket
import ssl
import time
from typing import Iterator, Mapping, NamedTuple, Optional
from urllib.parse import urlsplit

from .outputs import BLOCK, blocks
from .paths import Path

CONTINUE_WAIT_S = 3
EXPLANATION_WAIT_S = 2
MAX_REPLY = 1 << 16
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    explanation: str
    """The body, if it is short and has come whole."""


def exchange(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: Optional[Path],
    tls: Optional[ssl.SSLContext],
    stall_s: float,
) -> Reply:
    """Raises socket.timeout when nothing has moved for `stall_s`."""
    with _asking(method, url, headers, tls, stall_s) as connection:
        channel = connection.sock
        channel.setblocking(False)
        received = bytearray()
        if body:
            _send_body(channel, received, body, "Expect" in headers, stall_s)
        while not _answered(received):
            if not _wait(channel, stall_s):
                raise socket.timeout
            _receive(channel, received)
        return _read_reply(channel, received, has_body=method != "HEAD")


def download(
    url: str, headers: Mapping[str, str], target: Path, tls: Optional[ssl.SSLContext], stall_s: float
) -> Reply:
    with _asking("GET", url, headers, tls, stall_s) as connection, connection.getresponse() as reply:
        if reply.status != 200:
            return Reply(reply.status, reply.headers, reply.read(MAX_REPLY).decode(errors="replace"))
        with target.open("wb") as file:
            shutil.copyfileobj(reply, file, BLOCK)
        if reply.length:
            raise ConnectionError("the server hung up")
        return Reply(reply.status, reply.headers, "")


@contextlib.contextmanager
def _asking(
    method: str, url: str, headers: Mapping[str, str], tls: Optional[ssl.SSLContext], stall_s: float
) -> Iterator[http.client.HTTPConnection]:
    parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=stall_s, context=tls)
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=stall_s)
    )
    with contextlib.closing(connection):
        connection.request(method, parts.path + (parts.query and f"?{parts.query}"), headers=dict(headers))
        yield connection


def _send_body(channel: socket.socket, received: bytearray, body: Path, asked: bool, stall_s: float) -> None:
    """Stop as soon as the server has answered."""
    # Silence is no refusal: the server may be slow to open the file, or may not know `Expect`.
    patience = time.monotonic() + CONTINUE_WAIT_S
    while asked and not received and _wait(channel, patience - time.monotonic()):
        _receive(channel, received)
    if _answered(received):
        return
    for block in blocks(body):
        rest = memoryview(block)
        while rest:
            if not _wait(channel, stall_s, select.POLLIN | select.POLLOUT):
                raise socket.timeout
            _receive(channel, received)
            if _answered(received):
                return
            try:
                rest = rest[channel.send(rest) :]
            except _NOT_NOW:
                pass
            except OSError:
                # A server that hangs up in the middle has usually said why.
                return


def _wait(channel: socket.socket, seconds: float, events: int = select.POLLIN) -> bool:
    poll = select.poll()
    poll.register(channel, events)
    # poll counts milliseconds in 32 bits.
    return seconds > 0 and bool(poll.poll(min(seconds * 1000, 2**31 - 1)))


def _receive(channel: socket.socket, received: bytearray) -> None:
    """Add the bytes that have arrived.

    MAX_REPLY is larger than a TLS record, so no bytes stay in the TLS buffer, where `_wait` cannot see them.
    """
    with contextlib.suppress(*_NOT_NOW):
        data = channel.recv(MAX_REPLY)
        if not data:
            raise ConnectionError("the server hung up")
        received += data


def _answered(received: bytearray) -> bool:
    """Drop interim replies, and tell whether the head of the final one is here."""
    while b"\r\n\r\n" in received:
        if not re.match(rb"HTTP/1\.\d 1\d\d", received):
            return True
        del received[: received.index(b"\r\n\r\n") + 4]
    if len(received) > MAX_REPLY:
        raise http.client.HTTPException("the reply is not HTTP")
    return False


def _read_reply(channel: socket.socket, received: bytearray, has_body: bool) -> Reply:
    head, _, text = received.partition(b"\r\n\r\n")
    found = re.match(rb"HTTP/1\.\d (\d\d\d)", head)
    if not found:
        raise http.client.HTTPException("the reply is not HTTP")
    status, headers = int(found[1]), http.client.parse_headers(io.BytesIO(head.partition(b"\n")[2]))
    length = headers.get("Content-Length", "")
    # The body is read even if it is not needed. Otherwise the site would log a broken connection each time.
    if not (has_body and length.isdecimal() and int(length) <= MAX_REPLY):
        return Reply(status, headers, "")
    with contextlib.suppress(OSError):
        while len(text) < int(length) and _wait(channel, EXPLANATION_WAIT_S):
            _receive(channel, text)
    return Reply(status, headers, text.decode(errors="replace") if len(text) == int(length) else "")
