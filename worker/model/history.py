"""A task's jobs across its rounds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from worker.model import exit_codes
from worker.model.base import replace
from worker.model.id_ranges import from_ranges
from worker.model.jobs import Attempt, JobState, Node, Nodes, Resources, StoppedBy, job_order
from worker.model.record import Record, Round, RoundState
from worker.model.states import Status


@dataclass(frozen=True, slots=True)
class JobHistory:
    """A job across its rounds."""

    id: str
    parts: list[tuple[Round, Node]]
    """Oldest first."""

    @property
    def round(self) -> Round:
        return self.parts[-1][0]

    @property
    def node(self) -> Node:
        return self.parts[-1][1]

    @property
    def state(self) -> JobState:
        return self.node.state

    @property
    def cause(self) -> str:
        """Why the job failed, in one line."""
        if self.node.note or not self.node.attempts:
            return self.node.note
        last = self.node.attempts[-1]
        return f"exit code {last.exit_code}: {last.message.strip().partition(chr(10))[0]}"

    @property
    def last_asked(self) -> Resources:
        """The resources that a further round starts from. A round that never started does not count."""
        started = [node for round_, node in self.parts if round_.state is not RoundState.CANCELLED]
        return (started[-1] if started else self.node).asked

    @property
    def attempts(self) -> list[Attempt]:
        """Of all its rounds, oldest first."""
        return [attempt for _, node in self.parts for attempt in node.attempts]

    @property
    def has_succeeded(self) -> bool:
        """True also while its files are still being transferred."""
        attempts = self.node.attempts
        on_their_way = self.state is JobState.TRANSFERRING and bool(attempts) and not attempts[-1].exit_code
        return self.state is JobState.FINISHED or on_their_way

    @property
    def once_succeeded(self) -> bool:
        """Whether any attempt succeeded, even if its result was lost or the job was run again."""
        return any(attempt.exit_code in (0, exit_codes.RESULT_LOST) for attempt in self.attempts)

    def hung(self, cpu_share: float) -> bool:
        """Whether it was last removed for its run time, having used less than this share of one core."""
        last = self.last_attempt
        if not last or last.exit_code != exit_codes.WALL_TIME or last.cpu_user_s is None:
            return False
        return last.cpu_user_s + (last.cpu_system_s or 0) < cpu_share * (last.wall_s or 0)

    @property
    def last_attempt(self) -> Attempt | None:
        return next((node.attempts[-1] for _, node in reversed(self.parts) if node.attempts), None)


def job_histories(record: Record, nodes: Mapping[int, Nodes]) -> dict[str, JobHistory]:
    """Return every job of a task, in order of id."""
    parts: dict[str, list[tuple[Round, Node]]] = {}
    killed = from_ranges(record.killed_jobs)
    for round_ in record.rounds:
        for job_id, node in nodes.get(round_.number, {}).items():
            shown = _as_shown(round_, node, record.kill is Status.KILLED or job_id in killed)
            parts.setdefault(job_id, []).append((round_, shown))
    return {job_id: JobHistory(job_id, parts[job_id]) for job_id in sorted(parts, key=job_order)}


def count_states(jobs: Mapping[str, JobHistory]) -> dict[str, int]:
    return dict(Counter(job.state.value for job in jobs.values()))


def shown_state(node: Node) -> JobState:
    """A job that has succeeded is shown as transferring until its files have arrived."""
    on_their_way = node.state is JobState.FINISHED and (node.deliveries or node.uncollected)
    return JobState.TRANSFERRING if on_their_way else node.state


def _as_shown(round_: Round, node: Node, is_killed: bool) -> Node:
    """The unfinished jobs of a cancelled or abandoned round are shown as failed, or as killed."""
    if shown_state(node) is not node.state:
        return replace(node, state=shown_state(node))
    if round_.state not in (RoundState.CANCELLED, RoundState.ABANDONED) or node.state.final:
        return node
    state = JobState.KILLED if is_killed else JobState.FAILED
    stopped_by = StoppedBy.ABANDON if round_.state is RoundState.ABANDONED else None
    return Node(
        asked=node.asked, state=state, attempts=node.attempts, note=round_.reason, stopped_by=stopped_by
    )
