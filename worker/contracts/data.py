"""Data catalogues."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from worker.contracts.actions import Context
from worker.contracts.artifacts import Artifacts
from worker.contracts.base import Plugin
from worker.model.dataset import Dataset
from worker.model.request import DataRequest, TaskRequest
from worker.settings import Settings
from worker.settings.choices import CatalogChoice


@dataclass(frozen=True)
class Found:
    """A data catalogue's answer."""

    dataset: Dataset
    warnings: Sequence[str] = ()
    unusable: Mapping[str, str] = field(default_factory=dict)
    """Files of the dataset that no job may read, each with a reason such as "without parents". If the task
    selects one, it is refused; with Data.partialDataset, the file is listed as missing."""


class DataCatalog(Plugin, ABC):
    """Finds a task's input files."""

    remote: ClassVar[bool] = False
    """Whether it needs the network. If not, `taskworker submit` runs it too, to refuse a bad task early."""

    @abstractmethod
    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        """Return the files that `data` names, before any lumi mask. Raises Refuse, Retry or Fail."""

    def provide(self, context: Context) -> Found:
        """Discover a task's input. Override it to have data fetched first, raising Wait until it is there.

        If `services.offline` is true, change nothing anywhere.
        """
        return self.discover(context.request.data, context.artifacts)

    def keep(self, context: Context, dataset: Dataset) -> Sequence[str]:
        """Protect the accepted input from deletion, and return warnings. It is never called offline."""
        return ()


def catalog_name(request: TaskRequest, settings: Settings | None = None) -> str | None:
    """Return the plugin that finds a task's input; None if the task names none.

    Without `settings`, it is the default for that kind of input.
    """
    if request.jobs:
        return None
    chosen = settings.data if settings else CatalogChoice()
    if request.data.catalog:
        return chosen.file_catalog
    if request.data.dataset:
        return chosen.catalog
    return chosen.list_catalog if request.data.user_files else None
