"""The record of a task: the one truth about where it stands."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any

from worker import clock
from worker.model.base import ArtifactRef, Format, Frozen, replace
from worker.model.migrations import record_with_codes
from worker.model.request import LOCAL, ResubmitRequest
from worker.model.states import Command, Status

MAX_EVENTS = 200
MAX_WARNINGS = 50
UNCOLLECTED, UNDELIVERED = "uncollected", "undelivered"
"""In `Round.ids`: jobs whose result is only at the schedd, and those that then wait for a delivery."""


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


class Round(Frozen, frozen=True, kw_only=True, forbid_unknown_fields=True):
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
    layout: int = 1
    """The version of its spool folder."""
    deliveries: tuple[str, ...] = ()
    """The plugins that get the files of its jobs, in order."""
    paused: str = ""
    """Why its DAG is held, while a release would continue it."""
    ids: dict[str, str] | None = None
    """Its jobs as ranges, by state, but for the finished ones. None until it is first followed."""
    journal_at: tuple[int, int] = (0, 0)
    """The file of the journal, and the byte in it, up to which it has been taken in."""
    seen_until: float | None = None
    """When it is due for a closer look, even if its schedd shows no change."""
    ended_at: float | None = None
    logs_awaited: bool = False
    """It has ended, and DAGMan's own files have yet to be copied."""
    sandbox: ArtifactRef | None = None
    """The one that its jobs get, if the user has sent another since the task was submitted."""
    transfers_given_up: str = ""
    """As ranges: jobs that have succeeded, and whose user no longer waits for their files."""

    @property
    def live(self) -> bool:
        """Whether it may be able to start a job."""
        return self.state in (RoundState.COMMITTED, RoundState.SPOOLED, RoundState.STARTED)

    @property
    def unsent(self) -> bool:
        return self.state in (RoundState.PLANNED, RoundState.COMMITTED)

    @property
    def watched(self) -> bool:
        """Whether its schedd is asked about it."""
        return self.live or (self.state is RoundState.ABANDONED and not self.swept)

    @property
    def uncollected(self) -> bool:
        """Whether the schedd has files of it that the artifact store has not."""
        return self.logs_awaited or UNCOLLECTED in (self.ids or ())

    @property
    def undelivered(self) -> bool:
        return UNDELIVERED in (self.ids or ())


class Step(Frozen, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The link of a chain that is to run next, or is running."""

    command: Command
    turn: int
    """Grows with every link. A message with another number is stale."""
    actions: tuple[str, ...] = ()
    """This link and those after it. Empty until a worker has read them from its settings."""
    attempt: int = 0
    schedd_attempts: int = 0
    """Those of them that a schedd is to blame for. The round counts them, schedd by schedd."""
    crashes: int = 0
    due: float = 0
    parked: bool = False
    """Waiting, with no message under way."""
    overdue: float | None = None
    """When the reconciler is to publish it again."""
    deferrals: int = 0
    """How often the reconciler has held back because of a backlog."""
    lease_until: float | None = None
    stalled: bool = False
    """Parked by a fault of ours, since giving up would harm jobs that may be running."""
    wait_code: str = ""
    """The `code` of the Wait that parked it. The record's `note` has the message."""


class Event(Frozen, frozen=True, array_like=True):
    time: float
    text: str


class Record(Frozen, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The one truth about where a task stands."""

    _format = Format(3, {2: record_with_codes})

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
    """Jobs by state."""
    excused: tuple[str, ...] = ()
    """Jobs whose failure does not count, because a later stage has taken over their work."""
    killed_jobs: str = ""
    """As ranges: the jobs that a kill has stopped or is to stop, and that no resubmit has asked for since."""
    incomplete_jobs: str = ""
    """As ranges: the finished jobs that left some of their input unread, which no other job has since."""
    avoided_sites: tuple[str, ...] = ()
    """They have failed most of the task's jobs. New rounds leave them out as long as another remains."""
    recovered_as: str | None = None
    """The task that has taken over what this one has left undone."""
    recovers: str | None = None
    """The task whose undone work this one has taken over."""
    note: str = ""
    """What the task is waiting for."""
    idle_reason: str = ""
    """Why jobs that have long been idle match no slot."""
    warnings: tuple[str, ...] = ()
    proxy_warning: str = ""
    """The one of `warnings` that says that the proxy could not be renewed. The next renewal removes it."""
    failure: str | None = None
    jobs_failed: bool = False
    """Whether `failure` sums up failed jobs, and not some other cause."""
    events: tuple[Event, ...] = ()
    frontend: dict[str, Any] = {}
    """The front end's own notes."""
    killed_at: float | None = None
    disowned_tokens: tuple[str, ...] = ()
    """Of DAGs that may have started, and that no round stands for. They are removed on sight."""
    holdups: dict[str, str] = {}
    """What goes wrong or is awaited outside its step, by kind."""
    collect_at: float = 0
    """When its results are next to be fetched."""
    collect_strain: int = 0
    """How many fetches of its results in a row have timed out. The next asks for less."""
    deliver_at: float = 0

    @property
    def ended(self) -> bool:
        return self.step is None

    @property
    def live_rounds(self) -> tuple[Round, ...]:
        return tuple(round_ for round_ in self.rounds if round_.live)

    @property
    def files_on_their_way(self) -> bool:
        return any(round_.uncollected or round_.undelivered for round_ in self.rounds)

    @property
    def unsent_round(self) -> Round | None:
        """The round that the actions up to DagmanSubmitter work on."""
        return next((round_ for round_ in self.rounds if round_.unsent), None)

    @property
    def sent_sandbox(self) -> ArtifactRef | None:
        """The last that its user has sent with a resubmission."""
        return next((round_.sandbox for round_ in reversed(self.rounds) if round_.sandbox), None)

    @property
    def schedd(self) -> str | None:
        return next((r.schedd for r in reversed(self.rounds) if r.cluster is not None), None)

    def rounds_left_at(self, schedd: str) -> list[Round]:
        """Those that are live there, or whose files are only there."""
        return [r for r in self.rounds if r.schedd == schedd and (r.live or r.uncollected)]

    def with_round(self, number: int, **changes: Any) -> "Record":
        rounds = list(self.rounds)
        rounds[number] = replace(rounds[number], **changes)
        return replace(self, rounds=tuple(rounds))

    def with_event(self, text: str) -> "Record":
        return replace(self, events=(*self.events, Event(clock.now(), text))[-MAX_EVENTS:])

    def with_warnings(self, warnings: Iterable[str]) -> "Record":
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings)))[-MAX_WARNINGS:])

    def with_failure(self, failure: str | None, *, jobs_failed: bool = False) -> "Record":
        return replace(self, failure=failure, jobs_failed=jobs_failed)

    def without_token(self, number: int) -> "Record":
        """Retire a round's token, so that a DAG which bears it is swept away."""
        token = self.rounds[number].token
        if token is None:
            return self
        retired = replace(self, retired_tokens=(*self.retired_tokens, token))
        return retired.with_round(number, token=None)


Change = Callable[[Record], Record]
"""Applied to the newest record, perhaps several times, so it has no side effects."""
