"""The credentials that a job sends to a storage site, and which hosts may get them."""

import re
from pathlib import Path
from typing import List, Mapping, NamedTuple, Sequence
from urllib.parse import unquote, urlsplit

GRID_AUTHORITIES = "/etc/grid-security/certificates"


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
