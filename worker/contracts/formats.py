"""Task formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from worker.contracts.artifacts import Artifacts
from worker.contracts.base import Plugin
from worker.model.request import Submitter, TaskRequest


@dataclass(frozen=True)
class TaskFile:
    """A file that a user has given to a command."""

    path: Path
    text: str
    """Without a byte-order mark, and with line ends as "\\n"."""
    user: Submitter
    now: float
    artifacts: Artifacts
    """Where the format stores the sandbox and other files. They are deleted if the task is refused."""
    planning: bool = False
    """True if the task will not be submitted, as in `plan`. The format may then skip what only jobs need."""
    overrides: Mapping[str, object] = field(default_factory=dict)
    """Values that replace the file's own, by "Section.key". Text is as the user typed it."""


class TaskFormat(Plugin, ABC):
    """Reads a file on the user's own machine. Workers never see the file."""

    last_resort: ClassVar[bool] = False
    """Whether it is asked only after the other formats, because `recognises` accepts their files too."""
    takes_overrides: ClassVar[bool] = False
    """Whether it applies `TaskFile.overrides`. If not, a file that comes with any is refused."""

    @abstractmethod
    def recognises(self, file: TaskFile) -> bool: ...

    @abstractmethod
    def read(self, file: TaskFile) -> TaskRequest:
        """Return the task that the file describes, or raise Refuse, naming the field or line at fault."""
