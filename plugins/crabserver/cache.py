"""crabserver's cache: S3 objects, reached through the URLs that its `cache` API signs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx

from plugins.crabserver.rest import Outage, Rest, UnclearServerError, is_outage
from plugins.crabserver.settings import CrabserverSettings
from worker.api import MB, Refuse, Retry, Settings, connection_fault, https_client


class CacheOutage(Outage):
    """The cache does not answer, or says to come back later."""

    WAIT_CODE = "crabserver_cache"
    """The `wait_code` of a step that waits for the cache to come back."""


class Cache:
    """Downloads sandboxes and uploads files. A signed URL is a secret, so no message shows one."""

    def __init__(self, rest: Rest, settings: Settings) -> None:
        self._rest = rest
        self._limit_mb = settings.limits.max_sandbox_mb
        self._client = https_client(
            settings.tls, settings.of(CrabserverSettings).timeout_s, identify=False, public=True
        )

    def fetch_sandbox(self, user: str, name: str, path: Path) -> None:
        [url] = self._rest.get(
            "cache", subresource="download", objecttype="sandbox", username=user, tarballname=name
        )
        with _reaching_the_cache(), self._client.stream("GET", url) as response:
            if response.status_code == 404:
                raise _missing(name)
            _check(response, "the download of the sandbox")
            if int(response.headers.get("Content-Length", 0)) > self._limit_mb * MB:
                raise sandbox_too_large(self._limit_mb)
            # Raw, since the sandbox is a gzip file whatever Content-Encoding it was stored with.
            _save(response.iter_raw(), path, self._limit_mb)

    def upload(self, task: str, object_type: str, content: IO[bytes]) -> None:
        url, fields = self._rest.get("cache", subresource="upload", objecttype=object_type, taskname=task)
        with _reaching_the_cache():
            response = self._client.post(url, data=fields, files={"file": (object_type, content)})
        _check(response, f"the upload of {object_type}")

    def check(self) -> None:
        """Test the cache by asking for a sandbox that does not exist. That writes nothing."""
        [url] = self._rest.get(
            "cache", subresource="download", objecttype="sandbox", tarballname="no-such.tgz"
        )
        with _reaching_the_cache():
            response = self._client.get(url)
        # For a missing object, S3 answers AccessDenied unless the caller may list the bucket.
        if response.status_code != 404 and "<Code>AccessDenied<" not in response.text:
            _check(response, "a download")


def copy_sandbox(cache_url: str, user: str, name: str, path: Path, limit_mb: int) -> None:
    """Read a sandbox straight from the cache's bucket or folder."""
    from worker.api import file_system  # fsspec is slow to import

    files, root = file_system(cache_url, "crabserver.cache_url")
    try:
        with files.open(f"{root}/{user}/sandboxes/{name}", "rb") as content:
            _save(iter(lambda: content.read(MB), b""), path, limit_mb)
    except FileNotFoundError:
        raise _missing(name) from None
    except Refuse:
        raise
    except Exception as error:  # each of fsspec's back ends has errors of its own
        raise Retry(f"crabserver's cache cannot be read: {type(error).__name__}: {error}") from None


def sandbox_too_large(limit_mb: int) -> Refuse:
    return Refuse(
        f"The sandbox is over the limit of {limit_mb} MB. "
        "Send fewer input files, or read the large ones from storage."
    )


def _missing(name: str) -> Refuse:
    return Refuse(f"The sandbox {name} is not in crabserver's cache. Submit the task again.")


def _save(chunks: Iterable[bytes], path: Path, limit_mb: int) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > limit_mb * MB:
                raise sandbox_too_large(limit_mb)


def _check(response: httpx.Response, what: str) -> None:
    answer = f"crabserver's cache answers {what} with {response.status_code}."
    if is_outage(response):
        raise CacheOutage(answer)
    if not response.is_success:
        raise UnclearServerError(answer)


@contextmanager
def _reaching_the_cache() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        raise CacheOutage(f"crabserver's cache does not answer: {connection_fault(error)}") from None
