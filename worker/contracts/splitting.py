"""Splitting algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from worker.contracts.actions import Context
from worker.contracts.base import Plugin
from worker.errors import Refuse
from worker.model.dataset import Dataset
from worker.model.history import JobHistory
from worker.model.jobs import Plan
from worker.model.request import TaskRequest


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
