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
    """The next step of a task that is split as it goes."""

    plan: Plan | None
    """Further jobs, to be run as a new round."""
    reason: str
    excused: tuple[str, ...] = ()
    """Ended jobs whose work is no longer theirs. They are never rerun, and their failure does not count."""


class SplittingAlgorithm(Plugin, ABC):
    """Cuts a task into jobs."""

    job_type: ClassVar[str] = "Analysis"
    """The tasks that it splits: Analysis, which has input, or PrivateMC, which has none."""

    @abstractmethod
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        """Return the same jobs whenever the input is the same. Call `check_job_count` before making them."""

    def next_stage(self, context: Context, jobs: Mapping[str, JobHistory]) -> Stage | None:
        """DagmanResubmitter asks this of a staged task whenever jobs have ended. None: nothing to add now."""
        return None


def check_job_count(jobs: int, limit: int, remedy: str = "Raise unitsPerJob, or set totalUnits.") -> None:
    """Raise Refuse if there would be more jobs than the limit."""
    if jobs > limit:
        raise Refuse(f"The task would have {jobs:,} jobs; the limit is {limit:,}. {remedy}", "too_many_jobs")
