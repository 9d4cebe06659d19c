"""Where a task's outputs are at their storage site, and whether they are still there."""

import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

import httpx

from worker.contracts.registry import CREDENTIALS
from worker.errors import Fail, Refuse, Retry, SettingsError
from worker.model.base import replace
from worker.model.job_report import OutputFile
from worker.model.outputs import task_folder
from worker.model.request import TaskRequest
from worker.results.output_folder import path_of
from worker.services import Services
from worker.settings.https import connection_fault, https_client
from worker.settings.stageout import WEBDAV_SCHEMES
from worker.sites.storage import folder_url
from worker.store.results import DamagedResult

GRID_AUTHORITIES = Path("/etc/grid-security/certificates")
MAX_REDIRECTS = 10
_BLOCK = 1 << 20
_PLAIN_PATH = re.compile(r"(/(?!\.+(/|$))[A-Za-z0-9._-]+)+")


class Presence(StrEnum):
    PRESENT = "present"
    GONE = "gone"
    CHANGED = "changed"
    UNKNOWN = "unknown"
    """The site could not be asked, or gave no clear answer. The job keeps its state."""


@dataclass(frozen=True)
class FileCheck:
    presence: Presence
    reason: str = ""
    """Words to follow a colon; empty for a file that is present."""


class _CannotTell(Exception):
    pass


class StoredOutputs:
    """Locates and checks the stored files of one task. A `with` statement closes its connections."""

    def __init__(self, services: Services, request: TaskRequest) -> None:
        self._services, self._request = services, request
        self._urls: dict[str, str] = {}
        self._outage: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_http" in vars(self):
            self._http.close()

    def location(self, output: OutputFile) -> str:
        """Return the file's URL, or its LFN if the settings do not give the site's address."""
        try:
            return output.lfn if self._request.output.folder else self._url(output)
        except _CannotTell:
            return output.lfn

    def check(self, output: OutputFile) -> FileCheck:
        """Ask the site for the file's size and checksum. If it gives no checksum, the file is read."""
        try:
            if self._request.output.folder:
                return self._check_in_own_folder(output)
            url = self._url(output)
            if url.startswith("/"):
                return _check_in_folder(Path(url), output, Path(url).parents[: len(_folders_above(output))])
            if not url.startswith(WEBDAV_SCHEMES):
                raise _CannotTell("the site is not reached by WebDAV")
            return self._check_at_site(re.sub("^dav", "http", url), output)
        except _CannotTell as why:
            return FileCheck(Presence.UNKNOWN, str(why))

    def _check_in_own_folder(self, output: OutputFile) -> FileCheck:
        try:
            path = path_of(self._services.settings, self._request, output)
        except DamagedResult as error:
            raise _CannotTell(str(error)) from None
        if os.path.exists(path) and not os.path.isfile(path):
            return FileCheck(Presence.CHANGED, "it is not a file")
        return _check_in_folder(path, output, [Path(self._request.output.destination or "")])

    def _url(self, output: OutputFile) -> str:
        """The LFN comes from the job's report, which is not trusted: it must lie within the task's folder."""
        folder, _, name = output.lfn.rpartition("/")
        try:
            inside = output.lfn.startswith(f"{task_folder(self._request, ())}/")
            if not inside or not _PLAIN_PATH.fullmatch(output.lfn):
                raise _CannotTell("the job's report puts it outside the task's folder")
            if folder not in self._urls:
                settings = self._services.settings.stageout
                if not settings.has_storage:
                    raise _CannotTell("these settings have neither stageout.endpoints nor stageout.siteconf")
                self._urls[folder] = folder_url(self._request.output.destination or "", folder, settings)
        except (Refuse, Retry, Fail) as error:
            raise _CannotTell(str(error).rstrip(".")) from None
        return f"{self._urls[folder]}/{name}"

    def _check_at_site(self, url: str, output: OutputFile) -> FileCheck:
        if self._outage:
            raise _CannotTell(self._outage)
        try:
            return self._ask_about(url, output)
        except httpx.RequestError as error:
            why = f"the site did not answer: {connection_fault(error)}"
            # Otherwise a site that is down would cost a timeout for every file.
            if isinstance(error, httpx.ConnectError | httpx.TimeoutException):
                self._outage = why
            raise _CannotTell(why) from None
        except httpx.InvalidURL:
            raise _CannotTell("the site redirects to a malformed address") from None

    def _ask_about(self, url: str, output: OutputFile) -> FileCheck:
        reply = self._send("HEAD", url, {"Want-Digest": "adler32"})
        if reply.status_code != 200:
            # A server without checksums may refuse Want-Digest, and servers differ in the status they use.
            reply = self._send("HEAD", url)
        if reply.status_code == 404:
            self._require_a_folder_above(url, output)
            return FileCheck(Presence.GONE, "the site has no such file")
        self._require(reply, 200)
        length = reply.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else output.size
        digest = re.search(r"(?i)adler32=([0-9a-f]{1,8})\s*(,|$)", reply.headers.get("Digest", ""))
        if digest or size != output.size:
            return _compared(output, size, int(digest[1], 16) if digest else 0)
        reply = self._send("GET", url)
        try:
            self._require(reply, 200)
            return _compared(output, *_measured(reply.iter_raw(_BLOCK)))
        finally:
            reply.close()

    def _require_a_folder_above(self, url: str, output: OutputFile) -> None:
        """Believe a 404 only if the site shows a parent folder.

        A wrong address, an unmounted disk, or a site that hides files from unknown clients gives 404 too.
        """
        if url.startswith("https:") and not self._proxy:
            raise _CannotTell("the site does not show it without a proxy; run voms-proxy-init")
        for _ in _folders_above(output):
            url = url.rpartition("/")[0]
            reply = self._send("PROPFIND", url, {"Depth": "0"})
            if reply.status_code != 404:
                return self._require(reply, 207)
        raise _CannotTell("the site shows none of the folders above it")

    def _require(self, reply: httpx.Response, status: int) -> None:
        if reply.status_code != status:
            advice = "" if self._proxy or reply.status_code not in (401, 403) else "; run voms-proxy-init"
            words = httpx.codes.get_reason_phrase(reply.status_code)
            raise _CannotTell(f"the site answered {reply.status_code} {words}{advice}")

    def _send(self, method: str, url: str, headers: dict[str, str] | None = None) -> httpx.Response:
        """Follow redirects by hand, since httpx may change the method. Only a GET's reply is left open."""
        for _ in range(MAX_REDIRECTS):
            request = self._http.build_request(
                method, url, headers={"Accept-Encoding": "identity", **(headers or {})}
            )
            reply = self._http.send(request, stream=method == "GET")
            if not reply.has_redirect_location:
                return reply
            reply.close()
            url = re.sub("^dav", "http", str(reply.url.join(reply.headers["Location"])))
        raise _CannotTell(f"the site redirects more than {MAX_REDIRECTS} times")

    @cached_property
    def _proxy(self) -> str | None:
        """The caller's proxy, from where grid tools keep it, or else the proxy of the task's jobs."""
        own = os.environ.get("X509_USER_PROXY") or f"/tmp/x509up_u{os.getuid()}"
        if os.path.isfile(own) and os.stat(own).st_uid == os.getuid():
            return own
        with suppress(Refuse, Retry, Fail, SettingsError):
            plugin = self._services.plugin(CREDENTIALS, self._services.settings.credentials.plugin)
            if proxy := plugin.renew(self._request.user).proxy:
                return str(proxy)
        return None

    @cached_property
    def _http(self) -> httpx.Client:
        settings = self._services.settings
        usual = str(GRID_AUTHORITIES) if GRID_AUTHORITIES.is_dir() else None
        authorities = settings.tls.ca or os.environ.get("X509_CERT_DIR") or usual
        tls = replace(settings.tls, ca=authorities, certificate=self._proxy, key=self._proxy)
        try:
            return https_client(tls, settings.stageout.check_stall_s, public=True)
        except SettingsError:
            raise _CannotTell(
                f"the proxy {self._proxy} or the authorities in {authorities} cannot be read"
            ) from None


def _folders_above(output: OutputFile) -> list[PurePosixPath]:
    """Return the file's parent folders, up to the second level, such as /store/user."""
    return list(PurePosixPath(output.lfn).parents)[:-2]


def _check_in_folder(path: Path, output: OutputFile, above: Iterable[Path]) -> FileCheck:
    """A file is gone only if this machine has one of the folders `above` it."""
    try:
        with path.open("rb") as file:
            return _compared(output, *_measured(iter(lambda: file.read(_BLOCK), b"")))
    except FileNotFoundError:
        if any(folder.is_dir() for folder in above):
            return FileCheck(Presence.GONE, "there is no such file")
        raise _CannotTell("this machine has none of the folders above it") from None
    except OSError as error:
        raise _CannotTell(f"it cannot be read: {error.strerror}") from None


def _measured(blocks: Iterable[bytes]) -> tuple[int, int]:
    size, adler32 = 0, 1
    for block in blocks:
        size, adler32 = size + len(block), zlib.adler32(block, adler32)
    return size, adler32


def _compared(output: OutputFile, size: int, adler32: int) -> FileCheck:
    if size != output.size:
        return FileCheck(Presence.CHANGED, f"it has {size} bytes, and the job wrote {output.size}")
    if f"{adler32:08x}" != output.adler32:
        return FileCheck(Presence.CHANGED, f"its Adler-32 is {adler32:08x}, not that of what the job wrote")
    return FileCheck(Presence.PRESENT)
