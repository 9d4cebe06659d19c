"""Deletes temporary files after their transfer. A failure is only logged, since sites purge /store/temp."""

import re
from collections.abc import Sequence

import httpx

from plugins.data.web import for_each
from worker.api import get_logger

_DELETES_AT_ONCE = 8
_DELETE_TIMEOUT_S = 20
_MAX_REDIRECTS = 5


def remove_files(http: httpx.Client, site: str, urls: Sequence[str]) -> None:
    """Delete temporary files after their transfer. A failure is only logged, since sites purge /store/temp.

    It stops at the first failure, so that a site which is down costs one timeout.
    """
    try:
        for_each(lambda url: _remove(http, re.sub("^dav", "http", url)), urls, _DELETES_AT_ONCE)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Log only the error's type, because its text may quote a signed URL.
        get_logger().warning(f"Temporary files are left at {site}: {type(error).__name__}")


def _remove(http: httpx.Client, url: str) -> None:
    for _ in range(_MAX_REDIRECTS):
        reply = http.delete(url, timeout=_DELETE_TIMEOUT_S)
        if not reply.has_redirect_location:
            break
        url = str(reply.url.join(reply.headers["Location"]))  # httpx would follow a 302 with a GET
    if reply.status_code != 404:
        reply.raise_for_status()
