"""The base classes of task formats, credentials, data catalogues, splitters, site catalogues and pickers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

from worker.contracts.actions import Context
from worker.contracts.base import Plugin
from worker.contracts.condor import Offer
from worker.contracts.storage import Artifacts
from worker.errors import Refuse
from worker.model.dataset import Dataset
from worker.model.history import JobHistory
from worker.model.jobs import Plan
from worker.model.request import DataRequest, Submitter, TaskRequest
from worker.settings import Settings
from worker.settings.core import CatalogChoice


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
    samples_of: Callable[[str], Mapping[str, str]] = lambda _: {}
    """For a campaign's name, returns each sample's task. For an earlier file of the command that has no
    samples, its task is under "". For any other name it returns nothing."""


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

    def samples(self, file: TaskFile) -> Mapping[str, Callable[[], TaskRequest]]:
        """Return a function for each sample, which reads it with its `label`. A single task is under "".

        A format without campaigns need not override this.
        """
        return {"": partial(self.read, file)}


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
    if request.data.input_task:
        return "input_task"
    if request.data.catalog:
        return chosen.file_catalog
    if request.data.dataset:
        return chosen.catalog
    return chosen.list_catalog if request.data.user_files else None


@dataclass(frozen=True)
class Split:
    """A task's first jobs."""

    plan: Plan
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Stage:
    """The next stage of a task that is split while it runs, as with Automatic splitting."""

    plan: Plan | None
    """Further jobs, to be run as a new round."""
    reason: str
    excused: tuple[str, ...] = ()
    """Ended jobs whose work other jobs have taken over. They never run again, and their failure is
    ignored."""


class SplittingAlgorithm(Plugin, ABC):
    """Cuts a task into jobs."""

    job_type: ClassVar[str] = "Analysis"
    """The tasks that it splits: Analysis, which has input, or PrivateMC, which has none."""

    @abstractmethod
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        """Return the first jobs. The same input must give the same jobs. Call `check_job_count`
        beforehand."""

    def next_stage(self, context: Context, jobs: Mapping[str, JobHistory]) -> Stage | None:
        """Return a further stage, or None for now. It is called whenever jobs of a task with stages have
        ended."""
        return None


def check_job_count(jobs: int, limit: int, remedy: str = "Raise unitsPerJob, or set totalUnits.") -> None:
    """Raise Refuse if there would be more jobs than the limit."""
    if jobs > limit:
        raise Refuse(f"The task would have {jobs:,} jobs; the limit is {limit:,}. {remedy}", "too_many_jobs")


class SiteCatalog(Plugin, ABC):
    """Knows which sites exist. Its methods raise Retry while its source cannot be reached."""

    complete: bool = True
    """Whether it knows all sites, so that an unknown name can be refused."""

    @abstractmethod
    def processing_sites(self) -> frozenset[str]: ...

    @abstractmethod
    def storage_map(self) -> Mapping[str, Sequence[str]]:
        """Return, for each storage node, the processing sites that read from it."""

    @abstractmethod
    def banned_sites(self) -> frozenset[str]:
        """Return the global blacklist."""


@dataclass(frozen=True)
class Choice:
    """A picker's answer. The reason goes to the task's log."""

    name: str
    reason: str


class ScheddPicker(Plugin, ABC):
    """Chooses the schedd of a round."""

    @abstractmethod
    def pick(self, offers: Sequence[Offer], user: str) -> Choice:
        """Choose one of `offers`, which is never empty."""
