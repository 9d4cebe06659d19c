"""Turns a success into a failure when its report or an output is lost, so that the job can run again."""

from worker import clock
from worker.model import exit_codes
from worker.model.base import replace
from worker.model.jobs import Attempt, JobState, Node

_MAX_MESSAGE = 500


def lost(attempt: Attempt, why: str) -> Attempt:
    message = f"The job exited with 0, but {why}."[:_MAX_MESSAGE]
    return replace(attempt, exit_code=exit_codes.RESULT_LOST, message=message)


def failed_node(node: Node) -> Node:
    """Mark a job as failed. Its files are then not transferred, recorded or published."""
    return replace(node, state=JobState.FAILED, since=clock.now(), deliveries=(), deliver_at=0)
