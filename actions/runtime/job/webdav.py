"""Writes to grid storage over WebDAV, with the job's proxy as the client certificate."""

# ruff: noqa: UP035

import contextlib
import http.client
import os
import re
import socket
import ssl
import zlib
from pathlib import Path
from typing import Iterator, Optional
from urllib.parse import urljoin, urlsplit

from .failure import STAGE_OUT, STAGE_OUT_FORBIDDEN, TOO_MUCH_OUTPUT, Failure

GRID_AUTHORITIES = "/etc/grid-security/certificates"
CONTINUE_WAIT_S = 3
MAX_REDIRECTS = 5
BLOCK = 1 << 20
CODES = {401: STAGE_OUT_FORBIDDEN, 403: STAGE_OUT_FORBIDDEN, 507: TOO_MUCH_OUTPUT}


def put(path: Path, url: str) -> None:
    """Create the folders above `url`, replace what an earlier attempt left there, and check the copy."""
    _make_folder(_parent(url))
    delete(url)
    reply = _request("PUT", url, path)
    if reply.status not in (200, 201, 204):
        raise _refusal("PUT", url, reply)
    stored = _request("HEAD", url)
    if stored.status != 200:
        raise _refusal("HEAD", url, stored)
    size = str(path.stat().st_size)
    if stored.getheader("Content-Length", size) != size:
        raise Failure(STAGE_OUT, f"{url} has {stored.getheader('Content-Length')} bytes in place of {size}.")
    digest = re.search(r"adler32=([0-9a-f]+)", stored.getheader("Digest", ""), re.IGNORECASE)
    if digest and int(digest[1], 16) != _adler32(path):
        raise Failure(STAGE_OUT, f"{url} does not have the checksum of the file that was sent.")


def delete(url: str) -> None:
    _request("DELETE", url)


def _parent(url: str) -> str:
    return url.rstrip("/").rpartition("/")[0] + "/"


def _make_folder(url: str) -> None:
    """Servers differ in what they say of a folder that exists, so the PUT that follows is the judge."""
    if _request("MKCOL", url).status in (404, 409) and urlsplit(_parent(url)).path.strip("/"):
        _make_folder(_parent(url))
        _request("MKCOL", url)


def _request(method: str, url: str, body: Optional[Path] = None) -> http.client.HTTPResponse:
    """Storage doors redirect to the server that holds the disk."""
    place = re.sub("^dav", "http", url)
    for _ in range(MAX_REDIRECTS):
        try:
            reply = _exchange(method, place, body)
        except (OSError, http.client.HTTPException) as error:
            raise Failure(STAGE_OUT, f"{method} {url} failed: {error}.") from None
        if reply.status not in (301, 302, 307, 308):
            break
        place = urljoin(place, reply.getheader("Location", ""))
    return reply


def _exchange(method: str, url: str, body: Optional[Path]) -> http.client.HTTPResponse:
    parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, context=_tls())
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc)
    )
    headers = {"Want-Digest": "adler32"} if method == "HEAD" else {}
    if body:
        headers = {"Content-Length": str(body.stat().st_size), "Expect": "100-continue"}
    with contextlib.closing(connection):
        connection.request(method, parts._replace(scheme="", netloc="").geturl(), headers=headers)
        reply = _send_body(connection.sock, body) if body else connection.getresponse()
        reply.close()
        return reply


def _send_body(channel: socket.socket, body: Path) -> http.client.HTTPResponse:
    """Send only once the server wants it: a redirect or a refusal comes before the body."""
    reply = http.client.HTTPResponse(channel)
    channel.settimeout(CONTINUE_WAIT_S)
    try:
        wanted = reply.fp.peek(12)[9:12] == b"100"
    except socket.timeout:
        reply.close()
        reply, wanted = http.client.HTTPResponse(channel), True
    channel.settimeout(None)
    if wanted:
        # A server that hangs up in the middle has usually said why.
        with contextlib.suppress(ConnectionError):
            for block in _blocks(body):
                channel.sendall(block)
    reply.begin()
    return reply


def _tls() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    context.load_verify_locations(capath=os.environ.get("X509_CERT_DIR") or GRID_AUTHORITIES)
    proxy = os.environ.get("X509_USER_PROXY")
    if proxy:
        context.load_cert_chain(proxy)
    return context


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(BLOCK), b"")


def _adler32(path: Path) -> int:
    checksum = 1
    for block in _blocks(path):
        checksum = zlib.adler32(block, checksum)
    return checksum


def _refusal(method: str, url: str, reply: http.client.HTTPResponse) -> Failure:
    return Failure(CODES.get(reply.status, STAGE_OUT), f"{method} {url} got {reply.status} {reply.reason}.")
