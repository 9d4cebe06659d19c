"""Keeps a task from starting jobs while their outputs cannot be stored. Running jobs run on."""

from collections.abc import Mapping

from worker.api import JobState, Node, Nodes, Record, Settings, replace
from worker.engine import steps
from worker.errors import printable
from worker.model.exit_codes import OTHER_REMOVAL, STAGE_OUT
from worker.model.jobs import StoppedBy, as_ranges, from_ranges
from worker.model.outputs import temporary_sites_artifact

NOT_STARTED = "It was not started, because the outputs of other jobs could not be stored."


def keeps_failing(record: Record, settings: Settings) -> bool:
    return 0 < settings.stageout.failure_limit <= len(from_ranges(record.unstored_jobs))


def with_attempts(record: Record, number: int, before: Nodes, after: Nodes, settings: Settings) -> Record:
    """Count the attempts that have just ended. A first one that is retried may have met only a bad node."""
    ended = {job_id: node for job_id, node in after.items() if node.attempts != before[job_id].attempts}
    errors = {
        job_id: node.attempts[-1].message
        for job_id, node in ended.items()
        if node.attempts[-1].exit_code in STAGE_OUT and (node.state.final or len(node.attempts) > 1)
        if node.stopped_by is not StoppedBy.RETRY
    }
    any_stored = any(node.state is JobState.FINISHED for node in ended.values())
    return _counted(record, errors, any_stored and not _has_transfers(record, number), settings)


def with_deliveries(record: Record, number: int, before: Nodes, after: Nodes, settings: Settings) -> Record:
    """Count the transfers that have just ended or got stuck."""
    if not _has_transfers(record, number):
        return record
    errors = {
        job_id: node.note
        for job_id, node in after.items()
        if node.state is JobState.FAILED or (node.was_stuck and not before[job_id].was_stuck)
    }
    any_stored = any(node.state is JobState.FINISHED and not node.deliveries for node in after.values())
    return _counted(record, errors, any_stored, settings)


def _has_transfers(record: Record, number: int) -> bool:
    """Whether the round's jobs leave their files in temporary storage."""
    return temporary_sites_artifact(number) in record.artifacts


def _counted(record: Record, errors: Mapping[str, str], any_stored: bool, settings: Settings) -> Record:
    if any_stored or record.kill or record.ended:
        return replace(record, unstored_jobs="")
    was_failing = keeps_failing(record, settings)
    ids = from_ranges(record.unstored_jobs) | errors.keys()
    record = replace(record, unstored_jobs=as_ranges(ids))
    if not keeps_failing(record, settings):
        return record
    record = steps.cancel_waiting(record, NOT_STARTED)
    for round_ in record.live_rounds:
        if not round_.starts_no_jobs:
            record = record.with_round(round_.number, starts_no_jobs=True, seen="")
    if was_failing:
        return record
    job_id, error = max(errors.items())
    warning = (
        f"The task stopped starting jobs, because the outputs of {len(ids)} jobs in a row could not be "
        "stored. Mend the cause, and then resubmit the task. "
        f"Job {job_id}: {printable(error.strip().partition(chr(10))[0][:500])}"
    )
    return record.with_event(warning).with_warnings([warning], until_resubmit=True)


def as_not_started(node: Node) -> Node:
    """Such a job is stopped as a killed one is. But it is shown as failed, since its user did not kill it."""
    if not node.attempts:
        return replace(node, state=JobState.FAILED, note=NOT_STARTED)
    *earlier, last = node.attempts
    if last.exit_code == OTHER_REMOVAL and last.started is None and last.wall_s is None:
        last = replace(last, message=NOT_STARTED)
    return replace(node, state=JobState.FAILED, note="", attempts=(*earlier, last))
