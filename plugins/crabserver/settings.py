"""The crabserver front end."""

import re
from collections.abc import Iterable
from typing import Annotated

import msgspec

from worker.api import PluginSettings, Positive, Seconds

_REST_URL = re.compile(r"https://[^/?#@\s]+/crabserver/[a-z]+/?")
_WEB_URL = re.compile(r"https?://[a-z0-9.-]+\.[a-z]{2,}(:\d+)?(/[A-Za-z0-9_./-]*)?")


class CrabserverSettings(PluginSettings, frozen=True):
    """The crabserver front end."""

    table = "crabserver"

    url: str | None = None
    """https://<host>/crabserver/<instance>. Without it, nothing is polled or reported."""
    claim: bool = False
    """Whether to claim new tasks and commands. Only one service may: CRAB's own TaskWorker must have
    `is_canary`, or be stopped. If false, we take only rows that have our `name` already."""
    old_worker: str | None = None
    """The `name` of CRAB's own TaskWorker, if that runs beside us. It gets the commands for its tasks, and
    the new tasks outside our share."""
    share_percent: Annotated[int, msgspec.Meta(ge=0, le=100)] | None = None
    """How many of a hundred new tasks we keep. Required with `old_worker`."""
    old_worker_stopped: bool = False
    """Set this once `old_worker` is stopped for good. We then take every row, also those that it has left."""
    poll_interval_s: Seconds = 10
    """How often crabserver is asked for work."""
    recovery_interval_s: Seconds = 300
    """How often we look for rows that have our `name`, but no task in Redis."""
    batch: Positive = 50
    """Rows claimed with one call."""
    months: Positive = 2
    """A poll does not see tasks that were submitted more than this many months ago."""
    timeout_s: Seconds = 30
    """A call is cut when crabserver or its cache has been silent this long."""
    report_interval_s: Seconds = 1
    """How often changes are reported to crabserver."""
    report_retry_s: Seconds = 30
    """The pause after a report that failed."""
    log_interval_s: Seconds = 300
    """The least time between two uploads of the log of a running task."""
    schedd_names: dict[str, str] = {}
    """The name under which a schedd is reported, where that is not its own."""
    cache_url: str | None = None
    """crabserver's cache as a folder or an fsspec URL such as s3://bucket: where sandboxes are read when
    there is no `url`."""
    web_url: str | None = None
    """Where users reach `taskworker web`. Without it, `crab status` lists no jobs."""
    web_address: str = "127.0.0.1"
    """The address on which `taskworker web` listens."""
    web_port: Annotated[int, msgspec.Meta(gt=0, lt=65536)] = 8443
    """The port on which it listens."""
    web_certificate: str | None = None
    """The PEM host certificate of `taskworker web`. With one it speaks HTTPS, and identifies clients by a
    certificate or proxy from an authority in `tls.ca`. It does not start without this or
    `web_secret_file`."""
    web_key: str | None = None
    """The key of `web_certificate`, if that is in another file."""
    web_secret_file: str | None = None
    """A file with the secret that a reverse proxy sends in the header `X-Proxy-Secret`. That proxy gives its
    client's subject in `X-Client-DN`."""
    web_readers: tuple[str, ...] = ()
    """The subjects of those who may read every task's folder, such as operators, the Publisher and, for
    `taskworker doctor`, `tls.certificate`. Others read only their own."""

    def __post_init__(self) -> None:
        if self.url and not _REST_URL.fullmatch(self.url):
            raise ValueError("url must have the form https://<host>/crabserver/<instance>")
        if self.web_url and not _WEB_URL.fullmatch(self.web_url):
            raise ValueError(
                "web_url must be an http(s) URL with a lower-case host name that has a dot, such as "
                "https://tw.example.org:8443, since crabserver refuses bare names and IP addresses"
            )
        if not all(subject.startswith("/") and "=" in subject for subject in self.web_readers):
            raise ValueError("web_readers must be subjects of certificates, such as /DC=org/CN=Name")
        if (self.old_worker is None) != (self.share_percent is None):
            raise ValueError("old_worker and share_percent must be set together")
        if self.old_worker_stopped and not self.old_worker:
            raise ValueError("old_worker_stopped needs old_worker and share_percent")

    @property
    def beside(self) -> str | None:
        """The old TaskWorker's name, while it runs."""
        return None if self.old_worker_stopped else self.old_worker

    def private_files(self) -> Iterable[str | None]:
        return self.web_certificate, self.web_key, self.web_secret_file
