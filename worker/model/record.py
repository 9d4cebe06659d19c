"""The record of a task, which is the only authority on its state."""

import time
from collections.abc import Callable, Collection, Iterable
from enum import StrEnum
from typing import Any

from worker import clock
from worker.model.base import ArtifactRef, Format, Frozen, replace
from worker.model.jobs import Nodes
from worker.model.migrations import record_with_codes
from worker.model.request import LOCAL, Label, ResubmitRequest
from worker.model.states import Command, Status

MAX_EVENTS = 200
MAX_WARNINGS = 50
UNCOLLECTED, UNDELIVERED = "uncollected", "undelivered"
"""In `Round.ids`: jobs whose result is only at the schedd, and jobs that wait for a delivery plugin."""


class RoundState(StrEnum):
    """Where a round stands."""

    WAITING = "waiting"
    """It is a part of too many jobs for one DAG, and begins when earlier parts have ended."""
    PLANNED = "planned"
    """Its jobs are chosen. No DAG of it can start."""
    COMMITTED = "committed"
    """One submitted DAG is recorded as the round's. Only the schedd knows whether it was spooled."""
    SPOOLED = "spooled"
    STARTED = "started"
    """A poll of the schedd has seen DAGMan start."""
    ENDED = "ended"
    CANCELLED = "cancelled"
    """It never ran, and never will."""
    ABANDONED = "abandoned"
    """An operator gave up on its schedd. If that schedd answers again, the DAG is removed."""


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
    """The schedd at which it holds a DAG slot. This can change until the commit."""
    exhausted: tuple[str, ...] = ()
    """The schedds at which its submission has failed too often."""
    token: str | None = None
    cluster: int | None = None
    adopted: bool = False
    tries: int = 0
    """Failed tries at its present schedd."""
    spooled_at: float | None = None
    seen: str = ""
    """A digest of what the last poll saw, so that the next poll can skip an unchanged round."""
    swept: bool = False
    """Of an abandoned round: its schedd has answered, and its DAG is gone."""
    layout: int = 1
    """The version of its spool folder."""
    deliveries: tuple[str, ...] = ()
    """The plugins that get the files of its jobs, in order."""
    paused: str = ""
    """The hold reason of its DAG, if condor_release would continue the round."""
    ids: dict[str, str] | None = None
    """For each state except finished, the ids of its jobs as ranges. None before the first poll."""
    journal_at: tuple[int, int] = (0, 0)
    """How far the journal has been read: the number of a file, and an offset in it."""
    seen_until: float | None = None
    """When the round is next examined, even if its schedd shows no change."""
    ended_at: float | None = None
    logs_awaited: bool = False
    """It has ended, and DAGMan's own files have yet to be copied."""
    sandbox: ArtifactRef | None = None
    """The sandbox of its jobs, if the user has sent a new one since the task was submitted."""
    transfers_given_up: str = ""
    """As ranges: jobs that have succeeded, and whose user no longer waits for their files."""
    cools_down_until: int | None = None
    """While it is live: the end of the cool-down in which the schedd keeps its DAG."""
    refused_by: tuple[str, ...] = ()
    """The schedds that have refused some of its jobs, the latest first. It goes to another if it can."""
    caught_up: bool = False
    """The record lacked it, as after a restore, and has learnt of it from its schedd."""
    resubmitted: bool = False
    """Its user has asked for it with a resubmit."""
    starts_no_jobs: bool = False
    """Outputs could not be stored, so its jobs that are not running fail."""
    jobs: str = ""
    """As ranges: all its jobs. Empty up to format 2."""
    part: ArtifactRef | None = None
    """Set if it is one of several rounds into which jobs were divided: a copy of it as it was then."""

    @property
    def live(self) -> bool:
        """Whether it may be able to start a job."""
        return self.state in (RoundState.COMMITTED, RoundState.SPOOLED, RoundState.STARTED)

    @property
    def precedence(self) -> int:
        """Among a user's jobs of one priority, a round's go before those of a round of twice its size."""
        return -self.size.bit_length()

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
    """The action of a chain that is running, or is to run next."""

    command: Command
    turn: int
    """The step number. It grows with every action, and a message with another number is dropped."""
    actions: tuple[str, ...] = ()
    """This action and those after it. Empty until a worker has read them from its settings."""
    attempt: int = 0
    schedd_attempts: int = 0
    """The attempts that failed because of a schedd. The round has its own limit for these."""
    crashes: int = 0
    due: float = 0
    parked: bool = False
    """The step waits, and no Celery message exists for it."""
    overdue: float | None = None
    """When the reconciler is to publish it again."""
    deferrals: int = 0
    """How often the reconciler has put off publishing it, because messages were still queued."""
    lease_until: float | None = None
    stalled: bool = False
    """The step keeps failing, but is tried again because giving up would harm running jobs."""
    wait_code: str = ""
    """The `code` of the Wait that parked it. The record's `note` has the message."""


class Event(Frozen, frozen=True, array_like=True):
    time: float
    text: str


class Record(Frozen, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The state of a task. Nothing else decides what happens to the task next."""

    _format = Format(3, {2: record_with_codes})

    name: str
    user: str
    created: float
    expires: float
    """The end of the task's life, when its DAGs leave the queue."""
    origin: str = LOCAL
    label: Label | None = None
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
    """The schedds at which it waits for a DAG slot."""
    waiting_since: float | None = None
    schedd_errors: dict[str, tuple[str, ...]] = {}
    artifacts: dict[str, ArtifactRef] = {}
    groups: tuple[str, ...] = ()
    counts: dict[str, int] = {}
    """Jobs by state."""
    excused: tuple[str, ...] = ()
    """Jobs whose failure does not count, because a later stage has taken over their work."""
    killed_jobs: str = ""
    """As ranges: the jobs that were killed, or are being killed, and have not been resubmitted since."""
    incomplete_jobs: str = ""
    """As ranges: the finished jobs that left input unread, which no other job has been given since."""
    unread_share: float | None = None
    """The share of its own input that was missing when it last became COMPLETED or FAILED."""
    is_outdated: bool = False
    """Whether --again has replaced a task whose outputs it rests on. Only a new task can mend that."""
    unstored_jobs: str = ""
    """As ranges: the jobs whose outputs could not be stored, since the last success or resubmit."""
    avoided_sites: tuple[str, ...] = ()
    """Sites at which most of the task's jobs failed. New rounds avoid them if a job has another site."""
    recovered_as: str | None = None
    """The recovery task that was given this task's missing input."""
    recovers: str | None = None
    """In a recovery: the task whose missing input it was given."""
    input_task: str | None = None
    """The task whose outputs it reads."""
    merged_as: str | None = None
    """The task that merges its outputs. That is stored just after this one, so a crash may leave it out."""
    note: str = ""
    """What the task is waiting for."""
    idle_reason: str = ""
    """Why jobs that have long been idle match no slot."""
    warnings: tuple[str, ...] = ()
    until_resubmit: tuple[str, ...] = ()
    """The warnings that a resubmit removes. They stay here, so that a front end can remove them too."""
    proxy_warning: str = ""
    """The one of `warnings` that says that the proxy could not be renewed. The next renewal removes it."""
    failure: str | None = None
    jobs_failed: bool = False
    """Whether `failure` sums up failed jobs, and not some other cause."""
    events: tuple[Event, ...] = ()
    frontend: dict[str, Any] = {}
    """The front end's own notes."""
    killed_at: float | None = None
    dag_was_removed: bool = False
    """Whether the last kill was somebody's removal of a DAG, and no command."""
    foreign_schedd: str | None = None
    """A schedd that the front end has named with a kill, and to which this service has sent no round."""
    disowned_tokens: tuple[str, ...] = ()
    """Tokens of DAGs that may have started but belong to no round. A poll removes those DAGs."""
    holdups: dict[str, str] = {}
    """Why the task waits outside its step, such as for its results to be copied. By kind of wait."""
    collect_at: float = 0
    """When its results are next to be fetched."""
    collect_strain: int = 0
    """How many fetches of its results in a row have timed out. The next asks for less."""
    deliver_at: float = 0
    recall_rules: tuple[str, ...] = ()
    """The ids of the Rucio rules for which it has waited in its latest recall from tape, the newest last."""
    output_rules: dict[str, float] = {}
    """For the id of each Rucio rule that keeps its outputs for a limited time, when that ends."""

    @property
    def ended(self) -> bool:
        return self.step is None

    @property
    def shows_jobs(self) -> bool:
        """The jobs that were planned for a task that was never submitted have not failed."""
        return self.status not in (Status.SUBMITREFUSED, Status.SUBMITFAILED)

    @property
    def shown_failure(self) -> str:
        """What it said of missing input is out of date once a recovery has that input."""
        return "" if self.recovered_as and not self.jobs_failed else self.failure or ""

    @property
    def is_staged(self) -> bool:
        return any(round_.stage != "jobs" for round_ in self.rounds)

    @property
    def live_rounds(self) -> tuple[Round, ...]:
        return tuple(round_ for round_ in self.rounds if round_.live)

    @property
    def waiting_rounds(self) -> tuple[Round, ...]:
        return tuple(round_ for round_ in self.rounds if round_.state is RoundState.WAITING)

    @property
    def is_large(self) -> bool:
        """Whether it has had too many jobs for one DAG. Reading all of them at once is then avoided."""
        return any(round_.part for round_ in self.rounds)

    @property
    def files_on_their_way(self) -> bool:
        return any(round_.uncollected or round_.undelivered for round_ in self.rounds)

    @property
    def unsent_round(self) -> Round | None:
        """The round that the actions up to DagmanSubmitter work on."""
        return next((round_ for round_ in self.rounds if round_.unsent), None)

    @property
    def sent_sandbox(self) -> ArtifactRef | None:
        """The latest sandbox that the user has sent with a resubmission."""
        return next((round_.sandbox for round_ in reversed(self.rounds) if round_.sandbox), None)

    @property
    def schedd(self) -> str | None:
        return next((r.schedd for r in reversed(self.rounds) if r.cluster is not None), None)

    @property
    def rule_notice(self) -> str:
        """Says when Rucio may delete the outputs. Empty if it keeps them for good."""
        if not self.output_rules:
            return ""
        day = time.strftime("%Y-%m-%d", time.gmtime(min(self.output_rules.values())))
        commands = " and ".join(f"`rucio update-rule --lifetime SECONDS {id_}`" for id_ in self.output_rules)
        return f"Rucio keeps the outputs until {day}, and may then delete them. {commands} extends that."

    def rounds_left_at(self, schedd: str) -> list[Round]:
        """Return the rounds that are live at a schedd, or that have files which are only there."""
        return [r for r in self.rounds if r.schedd == schedd and (r.live or r.uncollected)]

    def with_round(self, number: int, **changes: Any) -> "Record":
        rounds = list(self.rounds)
        rounds[number] = replace(rounds[number], **changes)
        return replace(self, rounds=tuple(rounds))

    def with_event(self, text: str) -> "Record":
        return replace(self, events=(*self.events, Event(clock.now(), text))[-MAX_EVENTS:])

    def with_warnings(self, warnings: Iterable[str], *, until_resubmit: bool = False) -> "Record":
        new = tuple(warnings)
        return replace(
            self,
            warnings=tuple(dict.fromkeys((*self.warnings, *new)))[-MAX_WARNINGS:],
            until_resubmit=tuple(dict.fromkeys(self.until_resubmit + new * until_resubmit))[-MAX_WARNINGS:],
        )

    def without_warnings(self, outdated: Collection[str]) -> "Record":
        return replace(self, warnings=tuple(text for text in self.warnings if text not in outdated))

    def with_failure(self, failure: str | None, *, jobs_failed: bool = False) -> "Record":
        return replace(self, failure=failure, jobs_failed=jobs_failed)

    def without_token(self, number: int) -> "Record":
        """Retire a round's token, so that SweepStrays removes any DAG that has it."""
        token = self.rounds[number].token
        if token is None:
            return self
        retired = replace(self, retired_tokens=(*self.retired_tokens, token))
        return retired.with_round(number, token=None)


Change = Callable[[Record], Record]
"""It may be applied several times, each time to the newest record, so it must have no side effects."""


class RoundCopy(Frozen, frozen=True, kw_only=True):
    _format = Format(2)

    round: Round
    nodes: Nodes
    artifacts: dict[str, ArtifactRef] = {}
    groups: tuple[str, ...] = ()
    excused: tuple[str, ...] = ()
    parts: tuple[Round, ...] = ()
    """Of a large task: the rounds that have a `part`. No schedd knows of those that wait."""
