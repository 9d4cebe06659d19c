"""Users' credentials."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from worker.contracts.base import Plugin
from worker.model.request import Submitter


@dataclass(frozen=True)
class Credential:
    """The proxy and the groups with which a user's jobs run."""

    proxy: Path | None
    """A private file on this host. Its content never goes to Redis, the artifact store or a log."""
    groups: tuple[str, ...]
    expires: float | None = None
    """When the proxy or its VOMS attributes run out, whichever is first."""


class Credentials(Plugin, ABC):
    """Gets the proxy with which a user's jobs run."""

    needed: ClassVar[bool] = True
    """Whether jobs need a credential. If not, no task is checked for one, and nothing is renewed."""

    @abstractmethod
    def obtain(self, user: Submitter) -> Credential:
        """Return a credential that is good for a submission, or raise Refuse, Retry or Fail."""

    def renew(self, user: Submitter) -> Credential:
        """Return the longest-lived credential available for a running task, even one too short for
        `obtain`."""
        return self.obtain(user)
