"""Actions, which are the steps of a chain, and recurring actions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

from worker.contracts.services import Services
from worker.contracts.storage import Artifacts, DagSlot
from worker.errors import Fail
from worker.model.base import read_only, replace
from worker.model.history import JobHistory, job_histories
from worker.model.jobs import Node, Nodes, Plan, as_ranges
from worker.model.record import Change, Record, Round
from worker.model.request import TaskRequest
from worker.model.states import Status
from worker.settings import Settings

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

INPUT = "the input files"
"""For an action's `needs`: made by DataDiscovery."""
JOBS = "the jobs"
"""For an action's `needs`: made by Splitter."""
DAG = "the DAG"
"""For an action's `needs`: made by DagmanCreator."""
SUBMISSION = "the submitted DAG"
"""For an action's `needs`: made by DagmanSubmitter."""


class TaskHandle(Protocol):
    """A running step's access to its task, for as long as the step has the lease."""

    @property
    def record(self) -> Record: ...

    def update(self, change: Change, dag_slot: DagSlot | None = None) -> Record:
        """Write a change now. Raises LeaseLost if another step has taken the task over."""

    def nodes(self, numbers: Sequence[int]) -> dict[int, Nodes]: ...


@dataclass(frozen=True)
class Context:
    """What an action is given. It is read-only: the action returns its changes in a Done."""

    request: TaskRequest
    task: TaskHandle
    artifacts: Artifacts
    services: Services
    log: "FilteringBoundLogger"

    def __post_init__(self) -> None:
        object.__setattr__(self, "request", read_only(self.request))

    @property
    def record(self) -> Record:
        record, last = self.task.record, vars(self).get("_last_record")
        if last is None or last[0] is not record:  # actions ask for it dozens of times
            last = vars(self)["_last_record"] = record, read_only(record)
        return last[1]

    @property
    def settings(self) -> Settings:
        return self.services.settings

    @property
    def round(self) -> Round:
        """The round that is being prepared."""
        round_ = self.record.unsent_round
        if round_ is None:
            raise Fail("No jobs have been planned: the chain needs Splitter before this action.")
        return round_

    def round_jobs(self) -> tuple[Plan, Nodes]:
        """Return the plan cut down to the jobs of the round in preparation, and what each asks for."""
        stored = self.task.nodes([self.round.number])[self.round.number]
        nodes = {job_id: node for job_id, node in stored.items() if not node.state.final}
        return self.artifacts.plan(self.round.plan, nodes), nodes

    def histories(self) -> dict[str, JobHistory]:
        return job_histories(self.record, self.task.nodes(range(len(self.record.rounds))))


@dataclass(frozen=True)
class Done:
    """The action has done its work. These fields reach the record in one write, and the next action runs."""

    summary: str
    warnings: Sequence[str] = ()
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """Added to `record.artifacts`, for later actions."""
    new_round: tuple[Round, Nodes] | None = None
    change: Change | None = None
    until_resubmit: bool = field(default=False, kw_only=True)
    """Whether a resubmit makes `warnings` out of date, and so removes them."""

    def applied_to(self, record: Record) -> Record:
        record = record.with_warnings(self.warnings, until_resubmit=self.until_resubmit)
        record = replace(record, artifacts={**record.artifacts, **self.artifacts})
        if self.new_round:
            round_, nodes = self.new_round
            record = replace(record, rounds=(*record.rounds, replace(round_, jobs=as_ranges(nodes))))
        return self.change(record) if self.change else record


@dataclass(frozen=True)
class NextRound(Done):
    """Go on with the RESUBMIT chain, which builds and submits the unsent round."""


@dataclass(frozen=True)
class End(Done):
    """End the task with `status`. If the task was woken while the action ran, the action runs again
    instead."""

    status: Status = Status.COMPLETED


class Action(ABC):
    """A step of a chain. It may run again after a crash.

    It never sleeps, changes directory or sets the environment. It stops by raising Refuse, Retry, Wait
    or Fail.
    """

    offline: ClassVar[bool] = False
    """Whether `taskworker plan` runs it. Then `services.offline` is true, and there is no Redis or pool."""
    needs: ClassVar[tuple[str, ...]] = ()
    """What earlier actions must have made, such as JOBS. No worker starts with a chain that lacks it."""
    uses: ClassVar[tuple[str, ...]] = ()
    """What it uses but can do without. If an action of the chain makes that, it must come before this one."""
    makes: ClassVar[tuple[str, ...] | None] = None
    """What it makes for later actions, such as JOBS; None if it does not declare that."""
    last: ClassVar[bool] = False
    """Whether it must be the last action of its chain."""

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        """Whether this task needs the action. If not, it is left out of the task's chain."""
        return True

    @abstractmethod
    def run(self, context: Context) -> Done: ...


class RecurringAction(ABC):
    """Periodic work. It runs in one worker at a time, but after a fault two runs can overlap."""

    essential: ClassVar[bool] = False
    """Whether it runs even if the settings do not list it. If they list a subclass, that runs instead."""

    @abstractmethod
    def period(self, settings: Settings) -> float | None:
        """Seconds from the end of one run to the next; None if these settings have no use for it."""

    def subjects(self, services: Services) -> Sequence[str]:
        """Return what it works on, such as schedds. Each gets its own runs, so a slow one delays no other."""
        return [""]

    @abstractmethod
    def run(self, services: Services, subject: str) -> float | None:
        """It may return the seconds until its next run for this subject, if they are more than its period."""


def round_for(context: Context, plan: Plan, reason: str) -> tuple[Round, Nodes]:
    """Store a new plan, and return the round of all its jobs for `Done.new_round`."""
    usual = Node(asked=context.request.resources)
    nodes = {job.id: Node(asked=job.resources) if job.resources else usual for job in plan.jobs}
    round_ = Round(
        number=len(context.record.rounds),
        plan=context.artifacts.save(plan),
        size=len(nodes),
        stage=plan.stage,
        reason=reason,
        sandbox=context.record.sent_sandbox,
    )
    return round_, nodes
