"""A task's statuses, in CRAB's words, and the moves between them."""

from enum import StrEnum


class Command(StrEnum):
    """What can be asked of a task. Each has a chain."""

    SUBMIT = "SUBMIT"
    RESUBMIT = "RESUBMIT"
    KILL = "KILL"


class Status(StrEnum):
    """Where a task stands."""

    NEW = "NEW"
    QUEUED = "QUEUED"
    TAPERECALL = "TAPERECALL"
    UPLOADED = "UPLOADED"
    SUBMITTED = "SUBMITTED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    SUBMITREFUSED = "SUBMITREFUSED"
    SUBMITFAILED = "SUBMITFAILED"
    KILLED = "KILLED"
    KILLFAILED = "KILLFAILED"


NOTHING_RUNS = (Status.KILLED, Status.COMPLETED, Status.SUBMITREFUSED, Status.SUBMITFAILED)
"""In these, this service has nothing of the task that a kill could stop."""

_KILL_OUTCOMES = {Status.KILLED, Status.KILLFAILED}
_BEFORE_A_DAG = {Status.SUBMITREFUSED, Status.SUBMITFAILED} | _KILL_OUTCOMES

MOVES: dict[Status, set[Status]] = {
    Status.NEW: {Status.QUEUED} | _BEFORE_A_DAG,
    Status.QUEUED: {Status.TAPERECALL, Status.UPLOADED, Status.SUBMITTED, Status.FAILED} | _BEFORE_A_DAG,
    Status.TAPERECALL: {Status.QUEUED} | _BEFORE_A_DAG,
    Status.UPLOADED: {Status.NEW} | _KILL_OUTCOMES,
    Status.SUBMITTED: {Status.COMPLETED, Status.FAILED} | _KILL_OUTCOMES,
    Status.COMPLETED: {Status.SUBMITTED, Status.FAILED},
    Status.FAILED: {Status.SUBMITTED} | _KILL_OUTCOMES,
    Status.SUBMITREFUSED: _KILL_OUTCOMES,
    Status.SUBMITFAILED: {Status.NEW} | _KILL_OUTCOMES,
    Status.KILLED: {Status.SUBMITTED, Status.NEW, Status.KILLFAILED},
    Status.KILLFAILED: {Status.KILLED, Status.FAILED},
}


def check_move(old: Status, new: Status) -> None:
    if new != old and new not in MOVES[old]:
        raise ValueError(f"a task cannot move from {old} to {new}")
