"""Front ends: the services that hand us tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from worker.contracts.actions import Context, Done
from worker.contracts.base import Finding, Plugin, failed, ok
from worker.errors import TaskWorkerError
from worker.model.ads import Value
from worker.model.record import Record


@dataclass(frozen=True)
class WebFile:
    """A reply of `taskworker web`."""

    content_type: str
    chunks: Iterator[bytes]
    owner: str | None = None
    """The subject of a certificate, as /DC=org/CN=Name. Only they and the `readers` get the file."""


@dataclass(frozen=True)
class WebPlace:
    """Where `taskworker web` listens for a front end. It needs `certificate` or `secret_file`."""

    address: str = "127.0.0.1"
    port: int = 8443
    certificate: str | None = None
    """With one it speaks HTTPS, and admits only clients from an authority in `tls.ca`."""
    key: str | None = None
    secret_file: str | None = None
    """A file with a reverse proxy's secret. A request with that secret may name its client in a header."""
    readers: tuple[str, ...] = ()
    """The subjects of those who may read every file."""


class FrontEnd(Plugin, ABC):
    """A service that hands us tasks. Its entry-point name is the `origin` of its tasks."""

    remedy: ClassVar[str] = "Check the settings of this front end."
    """What `taskworker doctor` advises when `check` fails."""

    @abstractmethod
    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        """Act on a pushed task record, and say in a few words what was done. Must be safe to repeat."""

    def empties_outbox(self) -> bool:
        """Whether it reports the changed tasks in `store.outbox`. If so, a backlog there counts as a
        fault."""
        return False

    def fetch_sandbox(self, context: Context, path: Path) -> bool:
        """Copy the request's `remote_sandbox` to `path`, and return true.

        Return false, which fails the task, if this front end keeps no sandboxes. Raise Refuse if the sandbox
        is missing or over `limits.max_sandbox_mb`.
        """
        return False

    def publish_round(self, context: Context) -> Done:
        """Hand over the files of `context.round` before it is submitted."""
        return Done("Nothing to upload.")

    def ads(self, record: Record) -> Mapping[str, Value]:
        """Return attributes for the DAGs and jobs of one of its tasks."""
        return {}

    def others_wait_for(self, rule: str) -> bool:
        """Whether a task of another TaskWorker waits for this Rucio rule. Raise Retry if that is unknown."""
        return False

    def web_folder(self, record: Record) -> str | None:
        """Return the URL under which it serves the task's logs, as job_out.<id>.<retry>.txt."""
        return None

    def web_place(self) -> WebPlace:
        return WebPlace()

    def web_file(self, path: str) -> WebFile | None:
        """Return what `taskworker web` serves at a path, if anything."""
        return None

    def check(self) -> str:
        """Test the front end for `taskworker doctor`. Return a line on its state, or raise
        TaskWorkerError."""
        return "nothing to check"

    def findings(self) -> Iterator[Finding]:
        name = type(self).__name__.lower()
        try:
            yield ok(name, self.check())
        except TaskWorkerError as error:
            yield failed(name, error, self.remedy)
