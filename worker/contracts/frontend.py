"""Front ends: the services that hand us tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.contracts.actions import Context, Done
from worker.contracts.base import Plugin

CRABSERVER = "crabserver"
"""The front end that receives `taskworker.enqueue`."""


@dataclass(frozen=True)
class WebFile:
    content_type: str
    chunks: Iterator[bytes]


class FrontEnd(Plugin, ABC):
    """Its entry-point name is the `origin` of its tasks."""

    @abstractmethod
    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        """Act on a pushed task record, and say in a few words what was done. Must be safe to repeat."""

    def fetch_sandbox(self, context: Context, path: Path) -> bool:
        """Copy the `remote_sandbox` to `path`; false if the settings name no place to get it from.

        Raise Refuse if it is missing or over `limits.max_sandbox_mb`.
        """
        return False

    def publish_round(self, context: Context) -> Done:
        """Hand over the files of `context.round` before it is submitted."""
        return Done("Nothing to upload.")

    def web_file(self, path: str) -> WebFile | None:
        """Return what `taskworker web` serves at a path, if anything."""
        return None

    def check(self) -> str:
        """Say how the front end is, for `taskworker doctor`. Raise TaskWorkerError if it is unwell."""
        return "nothing to check"
