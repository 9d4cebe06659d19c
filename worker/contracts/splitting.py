"""Splitting algorithms."""

from abc import ABC
from collections.abc import Mapping
from dataclasses import dataclass

from worker.contracts.actions import Context
from worker.contracts.base import Plugin
from worker.model.history import JobHistory
from worker.model.jobs import Plan


@dataclass(frozen=True)
class Stage:
    """The next step of a task that is split as it goes."""

    plan: Plan | None
    """Further jobs, to be run as a new round."""
    reason: str
    excused: tuple[str, ...] = ()
    """Ended jobs whose work is no longer theirs. They are never rerun, and their failure does not count."""


class SplittingAlgorithm(Plugin, ABC):
    def next_stage(self, context: Context, jobs: Mapping[str, JobHistory]) -> Stage | None:
        """DagmanResubmitter asks this of a staged task whenever jobs have ended. None: nothing to add now."""
        return None
