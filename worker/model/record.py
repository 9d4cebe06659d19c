"""The record of a task: the one truth about where it stands."""

import time
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any

from worker.model.base import ArtifactRef, Frozen, replace
from worker.model.request import LOCAL, ResubmitRequest
from worker.model.states import Command, Status

MAX_EVENTS = 200
MAX_WARNINGS = 50


class RoundState(StrEnum):
    """Where a round stands."""

    PLANNED = "planned"
    """Its jobs are chosen. No DAG of it can start."""
    COMMITTED = "committed"
    """One DAG is named as the round's. Only its schedd knows whether it has its files."""
    SPOOLED = "spooled"
    STARTED = "started"
    """A look at the schedd has seen DAGMan start."""
    ENDED = "ended"
    CANCELLED = "cancelled"
    """It never ran, and never will."""
    ABANDONED = "abandoned"
    """An operator gave up on its schedd. Removed if the schedd answers again."""


class Round(Frozen, frozen=True, kw_only=True):
    """One DAG of some of the task's jobs."""

    number: int
    plan: ArtifactRef
    size: int
    stage: str = "jobs"
    reason: str = ""
    state: RoundState = RoundState.PLANNED
    bundle: ArtifactRef | None = None
    description: ArtifactRef | None = None
    """DAGJob.jdl, as submitted."""
    spool: dict[str, ArtifactRef] = {}
    """DAGMan's own files, copied when the round ended."""
    schedd: str | None = None
    """Where it has a seat. Before the commit this can still change."""
    exhausted: tuple[str, ...] = ()
    """Schedds whose tries are used up."""
    token: str | None = None
    cluster: int | None = None
    adopted: bool = False
    tries: int = 0
    """Failed tries at its present schedd."""
    spooled_at: float | None = None
    seen: str = ""
    """A digest of what the last look saw, so that the next can skip a quiet round."""
    swept: bool = False
    """Of an abandoned round: its schedd has answered, and its DAG is gone."""

    @property
    def live(self) -> bool:
        """Whether it may be able to start a job."""
        return self.state in (RoundState.COMMITTED, RoundState.SPOOLED, RoundState.STARTED)

    @property
    def unsent(self) -> bool:
        return self.state in (RoundState.PLANNED, RoundState.COMMITTED)


class Step(Frozen, frozen=True, kw_only=True):
    """The link of a chain that is to run next, or is running."""

    command: Command
    turn: int
    """Grows with every link. A message with another number is stale."""
    actions: tuple[str, ...] = ()
    """This link and those after it. Empty until a worker has read them from its settings."""
    attempt: int = 0
    crashes: int = 0
    due: float = 0
    parked: bool = False
    """Waiting, with no message under way."""
    overdue: float | None = None
    """When the reconciler is to publish it again."""
    deferrals: int = 0
    """How often the reconciler has held back because of a backlog."""
    lease_until: float | None = None


class Event(Frozen, frozen=True, array_like=True):
    time: float
    text: str


class Record(Frozen, frozen=True, kw_only=True):
    """The one truth about where a task stands."""

    name: str
    user: str
    created: float
    expires: float
    """The end of the task's life, when its DAGs leave the queue."""
    origin: str = LOCAL
    revision: int = 0
    status: Status = Status.NEW
    updated: float = 0
    requeued: float | None = None
    """When it last went back to NEW."""
    step: Step | None = None
    """None when the task has ended."""
    turns: int = 0
    lease: int = 0
    """The number of the latest lease. Writes that show another are refused."""
    news: int = 0
    """Counts wake-up calls, so that a step notices one that came while it ran."""
    kill: Status | None = None
    """Set while a kill is pending or done: the status in which the task is to end."""
    resubmits: tuple[ResubmitRequest, ...] = ()
    proceeded: bool = False
    """The user has let a dry run continue."""
    rounds: tuple[Round, ...] = ()
    retired_tokens: tuple[str, ...] = ()
    waiting_for: tuple[str, ...] = ()
    """The schedds at which it queues for a seat."""
    waiting_since: float | None = None
    schedd_errors: dict[str, tuple[str, ...]] = {}
    artifacts: dict[str, ArtifactRef] = {}
    groups: tuple[str, ...] = ()
    counts: dict[str, int] = {}
    """Jobs by state, when the task last changed course."""
    excused: tuple[str, ...] = ()
    """Jobs whose failure does not count, because a later stage has taken over their work."""
    note: str = ""
    """What the task is waiting for."""
    idle_reason: str = ""
    """Why jobs that have long been idle match no slot."""
    warnings: tuple[str, ...] = ()
    failure: str | None = None
    events: tuple[Event, ...] = ()
    frontend: dict[str, Any] = {}
    """The front end's own notes."""

    @property
    def ended(self) -> bool:
        return self.step is None

    @property
    def live_rounds(self) -> tuple[Round, ...]:
        return tuple(round_ for round_ in self.rounds if round_.live)

    @property
    def unsent_round(self) -> Round | None:
        """The round that the actions up to DagmanSubmitter work on."""
        return next((round_ for round_ in self.rounds if round_.unsent), None)

    @property
    def schedd(self) -> str | None:
        return next((r.schedd for r in reversed(self.rounds) if r.cluster is not None), None)

    def with_round(self, number: int, **changes: Any) -> "Record":
        rounds = list(self.rounds)
        rounds[number] = replace(rounds[number], **changes)
        return replace(self, rounds=tuple(rounds))

    def with_event(self, text: str) -> "Record":
        return replace(self, events=(*self.events, Event(time.time(), text))[-MAX_EVENTS:])

    def with_warnings(self, warnings: Iterable[str]) -> "Record":
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings)))[-MAX_WARNINGS:])

    def without_token(self, number: int) -> "Record":
        """Retire a round's token, so that a DAG which bears it is swept away."""
        token = self.rounds[number].token
        if token is None:
            return self
        retired = replace(self, retired_tokens=(*self.retired_tokens, token))
        return retired.with_round(number, token=None)


Change = Callable[[Record], Record]
"""Applied to the newest record, perhaps several times, so it has no side effects."""
