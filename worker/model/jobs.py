"""A job: what it must do, what it asks for, and how its attempts went. Also sets of job ids, as ranges."""

from collections.abc import Container, Iterable
from enum import StrEnum
from itertools import groupby

import msgspec

from worker import clock
from worker.model import exit_codes
from worker.model.base import ArtifactRef, Format, Frozen, LumiRanges, load, replace
from worker.model.migrations import node_with_codes


class QueueNeeds(Frozen, frozen=True, kw_only=True):
    """Hashable, with sorted lists, so that jobs with the same needs are matched once."""

    cpu_time: int = 86400
    """Seconds, normalised to HEPSPEC06."""
    grid_ces: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()
    job_types: tuple[str, ...] = ()
    banned_sites: tuple[str, ...] = ()
    """Unlike a blacklist, these are banned even if the whitelist names them."""
    banned_grid_ces: tuple[str, ...] = ()
    banned_platforms: tuple[str, ...] = ()
    banned_job_types: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    whole_node: bool = False
    max_cores: int | None = None
    """The job takes up to this many cores if a slot has them free."""


class Resources(Frozen, frozen=True, kw_only=True):
    """What a job asks for in one round. A site list of None means the task's own."""

    memory_mb: int = 2000
    runtime_min: int = 1250
    cores: int = 1
    priority: int = 10
    whitelist: tuple[str, ...] | None = None
    blacklist: tuple[str, ...] | None = None
    avoid: tuple[str, ...] = ()
    """Sites where the job could not read its input; left out as long as another site remains."""
    disk_mb: int | None = None
    """None leaves the request for disk to the schedd's default."""
    per_slot: int = 1
    """How many such jobs one HTCondor job may run in turn."""


class ShellCommand(Frozen, frozen=True, kw_only=True):
    """A job that brings its own command, in place of the task's script."""

    executable: str
    arguments: str = ""
    """Put after the executable and run by a shell, on the execute node."""
    stdout: str = "std.out"
    stderr: str = "std.err"
    inputs: dict[str, str] = {}
    """Name in the job's folder to the file or folder in the task's sandbox that gets that name."""
    outputs: tuple[str, ...] = ()
    """Names or glob patterns to bring back."""
    environment: dict[str, str] = {}


class JobSpec(Frozen, frozen=True, kw_only=True, gc=False):
    """The work of one job. The script finds these fields in job.json."""

    id: str
    """Such as "7", or "<stage>-<n>" for the probe and tail jobs of automatic splitting."""
    files: tuple[str, ...] = ()
    parents: tuple[str, ...] = ()
    lumis: LumiRanges = {}
    """Empty means no restriction."""
    events: int | None = None
    first_event: int | None = None
    last_event: int | None = None
    first_lumi: int | None = None
    first_run: int | None = None
    sites: tuple[str, ...] | None = None
    """The processing sites that can serve the job's input; None if it can be read anywhere."""
    blocks: tuple[str, ...] = ()
    ramp_down_s: int | None = None
    """After this many seconds the job should finish its current lumi and report what it has done."""
    keep_outputs: bool = True
    retries: int | None = None
    """The number of automatic retries, if it differs from the service's setting."""
    resources: Resources | None = None
    """What the job asks for, if that differs from the task's resources."""
    command: ShellCommand | None = None
    needs: QueueNeeds | None = None
    rest_of: str | None = None
    """The finished job that left this input unread."""


class Plan(Frozen, frozen=True, kw_only=True):
    """The jobs that a splitter made, kept in the artifact store."""

    _format = Format(3)

    jobs: list[JobSpec]
    stage: str = "jobs"
    """Or a stage of automatic splitting: probe, processing or tail."""
    summary: dict[str, int | float | str] = {}
    """In the form of CRAB's splitting-summary.json."""


class _UnreadPlan(Frozen, frozen=True, kw_only=True):
    _format = Plan._format

    jobs: list[msgspec.Raw]
    stage: str = "jobs"
    summary: dict[str, int | float | str] = {}


class _Id(Frozen, frozen=True):
    id: str


def cut_down_plan(stored: bytes, ids: Container[str]) -> Plan:
    """Decode only these jobs, so that a round takes little memory however large its task is."""
    plan = load(stored, _UnreadPlan)
    named, whole = msgspec.json.Decoder(_Id).decode, msgspec.json.Decoder(JobSpec).decode
    jobs = [whole(job) for job in plan.jobs if named(job).id in ids]
    return Plan(jobs=jobs, stage=plan.stage, summary=plan.summary)


class JobState(StrEnum):
    """Where a job stands."""

    UNSUBMITTED = "unsubmitted"
    IDLE = "idle"
    RUNNING = "running"
    HELD = "held"
    TRANSFERRING = "transferring"
    COOLOFF = "cooloff"
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"

    @property
    def final(self) -> bool:
        return self in (JobState.FINISHED, JobState.FAILED, JobState.KILLED)


class Attempt(Frozen, frozen=True, kw_only=True):
    """One run of a job that has ended."""

    retry: int
    exit_code: int
    message: str = ""
    condor_id: str = ""
    site: str | None = None
    started: float | None = None
    ended: float | None = None
    wall_s: float | None = None
    cpu_user_s: float | None = None
    cpu_system_s: float | None = None
    memory_mb: float | None = None
    events: int | None = None
    output_bytes: int | None = None
    lumis: LumiRanges | None = None
    """The lumis that the job says it finished, if they are few. Otherwise they are only in `report`."""
    result: ArtifactRef | None = None
    """A zip file with the folders outputs/ and logs/."""
    report: ArtifactRef | None = None
    """The whole report, if it has more than these fields hold. `report_of` reads it."""
    awaited: dict[str, int] = {}
    """The sizes of its "report" and "result", while they are only at the schedd."""
    disk_mb: int | None = None
    """If it was removed for disk: what it had used or been given, whichever is more."""
    pack: str | None = None
    """If it shared its HTCondor job with other jobs: the id of the first of them."""

    @property
    def cause(self) -> str:
        """Why it has failed, in one line."""
        return f"exit code {self.exit_code}: {self.message.strip().partition(chr(10))[0]}"

    @property
    def run_time_s(self) -> float:
        """With set-up and stage-out, which the limit on run time counts too."""
        return max(self.ended - self.started if self.ended and self.started else 0, self.wall_s or 0)


class StoppedBy(StrEnum):
    """What kept a job from its end or its retries. Such a job is run again automatically."""

    HOLD = "hold"
    """DAGMan removed its jobs when its DAG was put on hold."""
    ABANDON = "abandon"
    """An operator gave up on its schedd."""
    REFUSAL = "refusal"
    """Its schedd did not let DAGMan submit it. The number of new rounds for this is limited."""
    NEIGHBOUR = "neighbour"
    """Its pack ended early because of another job."""
    SLOT = "slot"
    """Its pack lost its slot, perhaps because of this job."""
    RETRY = "retry"
    """It failed in a pack, with an exit code that is retried."""


class Node(Frozen, frozen=True, kw_only=True):
    """A job's part in one round."""

    _format = Format(3, {2: node_with_codes})

    asked: Resources
    state: JobState = JobState.UNSUBMITTED
    since: float = 0
    """When it entered this state."""
    site: str | None = None
    condor_id: str | None = None
    attempts: tuple[Attempt, ...] = ()
    note: str = ""
    """Why it is held, or why it ended without an attempt that says so."""
    stopped_by: StoppedBy | None = None
    deliveries: tuple[str, ...] = ()
    """The delivery plugins that have yet to handle its files, in order."""
    deliver_at: float = 0
    """When the first of them is to be asked again."""
    was_stuck: bool = False
    """A delivery has been failing for it, which has been counted against the destination."""
    may_have_succeeded: bool = False
    """Its round has ended without a trace of how it went. So it may have stored outputs."""

    @property
    def uncollected(self) -> bool:
        return any(attempt.awaited for attempt in self.attempts)


Nodes = dict[str, Node]
"""The jobs of one round, by id."""


def job_order(job_id: str) -> tuple[int, ...]:
    """Sort key: probes, then numbered jobs, then tails."""
    stage, _, number = job_id.rpartition("-")
    return (1, int(number)) if not stage else (int(stage) * 2, int(number))


def as_ranges(ids: Iterable[str]) -> str:
    ranges = []
    numbered = enumerate(sorted(ids, key=job_order))
    for _, run in groupby(numbered, lambda item: _run_of(*item)):
        first, *rest = (job_id for _, job_id in run)
        ranges.append(f"{first}:{rest[-1].rpartition('-')[2]}" if rest else first)
    return ",".join(ranges)


def _run_of(index: int, job_id: str) -> object:
    stage, _, number = job_id.rpartition("-")
    return job_id if number.startswith("0") else (stage, int(number) - index)


def from_ranges(text: str) -> set[str]:
    """Return the job ids in a text such as "1:40,45", the form in which a record holds them."""
    ids = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition(":")
        stage, dash, number = first.rpartition("-")
        ids.add(first)
        later = map(str, range(int(number) + 1, int(last or 0) + 1))
        ids.update(map(f"{stage}-".__add__, later) if dash else later)
    return ids


_MAX_MESSAGE = 500


def lost(attempt: Attempt, why: str) -> Attempt:
    message = f"The job exited with 0, but {why}."[:_MAX_MESSAGE]
    return replace(attempt, exit_code=exit_codes.RESULT_LOST, message=message)


def failed_node(node: Node) -> Node:
    """Mark a job as failed. Its files are then not transferred, recorded or published."""
    return replace(node, state=JobState.FAILED, since=clock.now(), deliveries=(), deliver_at=0)
