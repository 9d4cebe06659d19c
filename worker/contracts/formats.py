"""Task formats."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from worker.contracts.base import Plugin
from worker.model.request import Submitter, TaskRequest

if TYPE_CHECKING:
    from worker.store.artifacts import Artifacts


@dataclass(frozen=True)
class TaskFile:
    path: Path
    text: str
    """Without a byte-order mark, and with line ends as "\\n"."""
    user: Submitter
    now: float
    artifacts: "Artifacts"
    """For the sandbox and the like. Thrown away if the task is refused."""
    planning: bool = False
    """The task is only looked at, so the format may do without what only its jobs would need."""


class TaskFormat(Plugin, ABC):
    """Reads a file on the user's own machine. Workers never see the file."""

    @abstractmethod
    def recognises(self, file: TaskFile) -> bool: ...

    @abstractmethod
    def read(self, file: TaskFile) -> TaskRequest:
        """Raise Refuse, naming the field or line at fault."""
