"""A task's jobs across its rounds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from worker.model.jobs import Attempt, JobState, Node, Nodes, job_order
from worker.model.record import Record, Round, RoundState


@dataclass(frozen=True, slots=True)
class JobHistory:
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
    def last_attempt(self) -> Attempt | None:
        return next((node.attempts[-1] for _, node in reversed(self.parts) if node.attempts), None)


def job_histories(record: Record, nodes: Mapping[int, Nodes]) -> dict[str, JobHistory]:
    """Return every job of a task, in order of id."""
    parts: dict[str, list[tuple[Round, Node]]] = {}
    for round_ in record.rounds:
        for job_id, node in nodes.get(round_.number, {}).items():
            parts.setdefault(job_id, []).append((round_, _as_shown(record, round_, node)))
    return {job_id: JobHistory(job_id, parts[job_id]) for job_id in sorted(parts, key=job_order)}


def count_states(jobs: Mapping[str, JobHistory]) -> dict[str, int]:
    return dict(Counter(job.state.value for job in jobs.values()))


def _as_shown(record: Record, round_: Round, node: Node) -> Node:
    """A round that was given up takes its unfinished jobs with it."""
    if round_.state not in (RoundState.CANCELLED, RoundState.ABANDONED) or node.state.final:
        return node
    state = JobState.KILLED if record.status == "KILLED" else JobState.FAILED
    return Node(asked=node.asked, state=state, attempts=node.attempts, note=round_.reason)
