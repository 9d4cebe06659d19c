"""Data catalogues."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from worker.contracts.base import Plugin
from worker.model.dataset import Dataset
from worker.model.request import DataRequest, TaskRequest

if TYPE_CHECKING:
    from worker.settings import Settings
    from worker.store.artifacts import Artifacts


@dataclass(frozen=True)
class Found:
    dataset: Dataset
    warnings: Sequence[str] = ()


class DataCatalog(Plugin, ABC):
    remote: ClassVar[bool] = False
    """Whether it needs the network. If not, `taskworker submit` tries it before it enqueues a task."""

    @abstractmethod
    def discover(self, data: DataRequest, artifacts: "Artifacts") -> Found:
        """Return the files that `data` names, before any lumi mask. Raises Refuse, Retry or Fail."""


def catalog_name(request: TaskRequest, settings: "Settings | None" = None) -> str | None:
    """Return the plugin that finds a task's input; None if the task names none.

    Without `settings`, a dataset is taken to be in DBS.
    """
    if request.jobs:
        return None
    if request.data.catalog:
        return "local"
    if request.data.dataset:
        return settings.data.catalog if settings else "dbs"
    return "user_files" if request.data.user_files else None
