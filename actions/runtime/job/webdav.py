"""Writes and reads grid storage over WebDAV, and decides which hosts get the job's token or proxy."""

import http.client
import os
import re
import socket
import ssl
import zlib
from typing import List, Mapping, NamedTuple, Optional, Sequence
from urllib.parse import unquote, urljoin, urlsplit

from .exchange import Reply, download, exchange
from .failure import (
    STAGE_OUT,
    STAGE_OUT_FORBIDDEN,
    STAGE_OUT_TIMEOUT,
    TOO_MUCH_OUTPUT,
    Failure,
    TransientError,
    permanent_error_code,
)
from .outputs import blocks
from .paths import Path

GRID_AUTHORITIES = "/etc/grid-security/certificates"

MAX_REDIRECTS = 10
MAX_EXPLANATION = 200
EXIT_CODES = {401: STAGE_OUT_FORBIDDEN, 403: STAGE_OUT_FORBIDDEN, 507: TOO_MUCH_OUTPUT}
# 404 and 409 can mean that a folder could not be made, or that the server has not yet seen a new file.
TRANSIENT_STATUSES = {404, 408, 409, 423, 425, 429, *range(500, 600)} - {501, 505}
XROOTD_WANTS_TOKEN = "Unable to renaming to"
"""XRootD 5.5 answers a MOVE with this, unless the token is also in the query of the new name.

Only a server that gives this answer is sent the token in that way.
"""


class Login(NamedTuple):
    """A token, a proxy or neither. Never both, since a server judges a request by only one of them."""

    token: str = ""
    proxy: str = ""
    authorities: str = GRID_AUTHORITIES

    def __repr__(self) -> str:
        return "the token" if self.token else "the proxy" if self.proxy else "no credentials"


def logins(environment: Mapping[str, str], url: str) -> List[Login]:
    """Return the logins to try, in order. Without TLS no credential is sent."""
    nobody = Login(authorities=environment.get("X509_CERT_DIR") or GRID_AUTHORITIES)
    if not url.startswith(("davs:", "https:")):
        return [nobody]
    token, proxy = find_token(environment), environment.get("X509_USER_PROXY", "")
    found = [nobody._replace(token=token), nobody._replace(proxy=proxy)]
    return [login for login in found if login != nobody] or [nobody]


def find_token(environment: Mapping[str, str]) -> str:
    """Follow the first two steps of WLCG's token discovery. The others look in folders that users share."""
    token = environment.get("BEARER_TOKEN", "").strip()
    if token or not environment.get("BEARER_TOKEN_FILE"):
        return token
    try:
        return Path(environment["BEARER_TOKEN_FILE"]).read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def may_see_token(url: str, endpoint: str, domains: Sequence[str] = ()) -> bool:
    """Whether `url` has TLS, and is on the endpoint's host or in one of `domains`.

    The endpoint's own domain is not enough: se.ac.uk shares its domain with every British university.
    """
    parts = urlsplit(url)
    host = parts.hostname or ""
    in_domain = any(f".{host}".endswith(f".{domain.lower()}") for domain in domains)
    return parts.scheme == "https" and (host == urlsplit(endpoint).hostname or in_domain)


def holds_token(url: str, token: str) -> bool:
    return bool(token) and token in unquote(unquote(url))


def without_token(url: str, token: str) -> str:
    """Take the token out of a URL's query. XRootD copies it into every redirect, wherever that leads."""
    parts = urlsplit(url)
    kept = [field for field in parts.query.split("&") if not holds_token(field, token)]
    return parts._replace(query="&".join(kept)).geturl()


def censored(text: str, token: str) -> str:
    """Hide the token, and also the queries of URLs, where a server puts the signature of a redirect."""
    if token:
        text = text.replace(token, "<token>")
    text = re.sub(r"\?[\w.&%-]+=\S*", "?<hidden>", text)
    # A copy command may have traded the token for another, and a server may quote only a part of it.
    return re.sub(r"(?i:bearer(?: |%20))[\w.~+/=%-]{20,}|\beyJ[\w.-]{10,}", "<token>", text)


class Client(NamedTuple):
    login: Login
    stall_s: float = 600
    token_domains: Sequence[str] = ()


def put(path: Path, url: str, client: Client) -> bool:
    """Create the folders above `url`, replace what an earlier try left there, and check the copy.

    Return whether the server gave a checksum to compare.
    """
    _make_folder(client, _parent(url))
    _request(client, "DELETE", url)
    size = path.stat().st_size
    headers = {"Content-Length": str(size)}
    # XRootD never answers when it is asked whether it wants an empty body.
    reply = _request(client, "PUT", url, {**headers, "Expect": "100-continue"} if size else headers, path)
    if reply.status == 417:
        reply = _request(client, "PUT", url, headers, path)
    if reply.status not in (200, 201, 204):
        raise _refusal(client, "PUT", url, reply)
    return _check_copy(client, path, url)


def get(url: str, path: Path, client: Client) -> None:
    reply = _request(client, "GET", url, body=path)
    if reply.status != 200:
        raise _refusal(client, "GET", url, reply)


def delete(url: str, client: Client) -> None:
    reply = _request(client, "DELETE", url)
    if reply.status not in (200, 202, 204, 404):
        raise _refusal(client, "DELETE", url, reply)


def move(url: str, new_url: str, client: Client) -> bool:
    """Rename a file within its folder, to a name that is free. Return whether there was such a file.

    Servers differ in what they say of a missing file, and an earlier try may have lost only its reply.
    """
    reply = _request(client, "MOVE", url, {"Destination": new_url.rpartition("/")[2], "Content-Length": "0"})
    if reply.status in (200, 201, 204):
        return True
    if _exists(client, url):
        raise _refusal(client, "MOVE", url, reply)
    return _exists(client, new_url)


def _exists(client: Client, url: str) -> bool:
    reply = _request(client, "HEAD", url)
    if reply.status not in (200, 404):
        raise _refusal(client, "HEAD", url, reply)
    return reply.status == 200


def properties(url: str, client: Client, depth: int) -> Reply:
    """Ask about a file or folder, and at depth 1 about its entries too."""
    return _request(client, "PROPFIND", url, {"Depth": str(depth), "Content-Length": "0"})


def _check_copy(client: Client, path: Path, url: str) -> bool:
    stored = _request(client, "HEAD", url, {"Want-Digest": "adler32"})
    if stored.status != 200:
        # A server without checksums may refuse the whole request, each with a status of its own.
        stored = _request(client, "HEAD", url)
    if stored.status != 200:
        raise _refusal(client, "HEAD", url, stored)
    size, length = path.stat().st_size, stored.headers.get("Content-Length", "").strip()
    if length.isdecimal() and int(length) != size:
        raise TransientError(STAGE_OUT, f"{url} has {length} bytes in place of {size}.")
    digests = ",".join(stored.headers.get_all("Digest", []))
    digest = re.search(r"adler32=([0-9a-f]{1,8})\s*(,|$)", digests, re.IGNORECASE)
    if digest and int(digest[1], 16) != _adler32(path):
        raise TransientError(STAGE_OUT, f"{url} does not have the checksum of the file that was sent.")
    if not (digest or length.isdecimal()):
        raise Failure(
            STAGE_OUT, f"{url} cannot be checked: the site gives neither its size nor its checksum."
        )
    return bool(digest)


def _parent(url: str) -> str:
    return url.rstrip("/").rpartition("/")[0] + "/"


def _make_folder(client: Client, url: str) -> None:
    """Errors are ignored, because servers answer differently if the folder exists. The PUT will show them."""
    if _request(client, "MKCOL", url).status in (404, 409) and urlsplit(_parent(url)).path.strip("/"):
        _make_folder(client, _parent(url))
        _request(client, "MKCOL", url)


def _request(
    client: Client,
    method: str,
    url: str,
    headers: Optional[Mapping[str, str]] = None,
    body: Optional[Path] = None,
) -> Reply:
    try:
        return _follow_redirects(client, method, re.sub("^dav", "http", url), headers or {}, body)
    except socket.timeout:
        raise TransientError(
            STAGE_OUT_TIMEOUT, f"{method} {url} stood still for {client.stall_s:g} s."
        ) from None
    except (http.client.InvalidURL, ValueError) as error:
        # Python's message would quote the URL, which may contain a signature.
        why = str(error) if isinstance(error, ssl.CertificateError) else "it leads to a malformed address"
        raise Failure(STAGE_OUT, f"{method} {url} failed: {why}.") from None
    except (OSError, http.client.HTTPException) as error:
        distrust = re.search("CERTIFICATE|UNKNOWN_CA", getattr(error, "reason", None) or "")
        raise (Failure if distrust else TransientError)(
            STAGE_OUT, f"{method} {url} failed: {error}."
        ) from None


def _follow_redirects(
    client: Client, method: str, url: str, headers: Mapping[str, str], body: Optional[Path]
) -> Reply:
    """A site's front server redirects to a disk server. No token follows a redirect out of the site."""
    token, place, outsider = client.login.token, url, None
    if not re.fullmatch(r"[A-Za-z0-9._~+/=-]*", token):
        raise Failure(STAGE_OUT_FORBIDDEN, "BEARER_TOKEN or its file does not hold a valid token.")
    for _ in range(MAX_REDIRECTS + 1):
        parts = urlsplit(place)
        if token and not outsider and not may_see_token(place, url, client.token_domains):
            outsider = f"{parts.scheme}://{parts.hostname}"
        if outsider:
            place = without_token(place, token)
        if parts.scheme not in ("http", "https") or (outsider and holds_token(place, token)):
            raise Failure(STAGE_OUT, f"{method} {url} was redirected to an address that is not safe to use.")
        shown = token and not outsider and not holds_token(place, token)
        authorization = {"Authorization": f"Bearer {token}"} if shown else {}
        tls = _tls(client.login) if parts.scheme == "https" else None
        sent = {**headers, **authorization}
        if method == "MOVE":
            # A server takes a new name only under its own address.
            sent["Destination"] = urljoin(place, f"./{headers['Destination']}")
        if method == "GET" and body:
            reply = download(place, sent, body, tls, client.stall_s)
        else:
            reply = exchange(method, place, sent, body, tls, client.stall_s)
        if method == "MOVE" and token and not outsider and XROOTD_WANTS_TOKEN in reply.explanation:
            sent["Destination"] += f"?authz=Bearer%20{token}"
            reply = exchange(method, place, sent, body, tls, client.stall_s)
        if outsider and reply.status in (401, 403):
            why = f"The token was not sent to {outsider}. That needs TLS, and perhaps stageout.token_domains"
            return reply._replace(explanation=why)
        if reply.status not in (301, 302, 307, 308) or "Location" not in reply.headers:
            return reply
        place = re.sub("^dav", "http", urljoin(place, reply.headers["Location"]))
    raise TransientError(STAGE_OUT, f"{method} {url} was redirected more than {MAX_REDIRECTS} times.")


def _tls(login: Login) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if os.path.isfile(login.authorities):
        context.load_verify_locations(cafile=login.authorities)
    else:
        context.load_verify_locations(capath=login.authorities)
    if login.proxy:
        try:
            context.load_cert_chain(login.proxy)
        except OSError as error:
            raise Failure(STAGE_OUT, f"The proxy in X509_USER_PROXY cannot be read: {error}.") from None
    return context


def _adler32(path: Path) -> int:
    checksum = 1
    for block in blocks(path):
        checksum = zlib.adler32(block, checksum)
    return checksum


def _refusal(client: Client, method: str, url: str, reply: Reply) -> Failure:
    words = censored(reply.explanation, client.login.token)
    # A page of HTML or XML says no more than the status.
    words = "" if words.lstrip().startswith("<") and "</" in words else " ".join(words.split())
    status = f"{reply.status} {http.client.responses.get(reply.status, '')}".strip()
    message = f"{method} {url} got {status}{words and ': '}{words[:MAX_EXPLANATION].rstrip('.')}."
    # XRootD answers 500 for many errors, among them a full disk.
    code = EXIT_CODES.get(reply.status) or (permanent_error_code(words) if reply.status == 500 else None)
    if code:
        return Failure(code, message)
    return (TransientError if reply.status in TRANSIENT_STATUSES else Failure)(STAGE_OUT, message)
