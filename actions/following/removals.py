"""Tells from a DAG's ad that its task was killed: by this service, or by somebody who removed the DAG."""

from actions.following.attempts import CLOCK_SLACK_S
from worker.api import Ad, Record, Round, Services, Status, replace
from worker.condor.dags import BY_US, KILLED, ROUND_ENDED, JobStatus, dag_of
from worker.engine import steps
from worker.errors import printable
from worker.schedds.task_dags import ATTRIBUTES

_SPOOLING_FAILED = ("Staging of job files failed", "Spooling is taking too long")
"""With these reasons the schedd itself removes a job whose files have not arrived."""


def was_killed(record: Record, dag: Ad | None) -> bool:
    """A DAG's own policy removes it only when its round or its task's life has ended."""
    if dag is None or dag["JobStatus"] != JobStatus.REMOVED:
        return False
    reason = str(dag.get("RemoveReason"))
    if reason.startswith(KILLED):
        return True
    has_ended = dag.get(ROUND_ENDED) or dag.get("LastJobStatus") == JobStatus.COMPLETED
    was_over = has_ended or (dag.get("EnteredCurrentStatus") or 0) >= record.expires
    return not (was_over or BY_US in reason or reason in _SPOOLING_FAILED)


def last_ad(services: Services, record: Record, round_: Round) -> Ad | None:
    """Return the ad of a DAG that has left the queue, if the schedd's history has it."""
    assert round_.schedd
    since = record.created - CLOCK_SLACK_S
    return next(iter(services.condor.history(round_.schedd, dag_of(record, round_), ATTRIBUTES, since)), None)


def kill_if_removed(services: Services, record: Record, round_: Round, dag: Ad | None) -> Record:
    """Kill the task if the DAG of this live round shows a kill, and return the record."""
    if record.kill or dag is None or not was_killed(record, dag):
        return record
    killed_at = dag.get("EnteredCurrentStatus") or 0
    reason = printable(str(dag.get("RemoveReason") or "no reason given")[:500])
    warning = f"The task was killed by the removal of its DAG at {round_.schedd}: {reason}"

    def killed(record: Record) -> Record:
        is_live = any((r.token, r.cluster) == (round_.token, round_.cluster) for r in record.live_rounds)
        # A restored record learns of a resubmission only by its round.
        later = (r for r in record.rounds[round_.number + 1 :] if r.caught_up)
        if record.kill or not is_live or any((r.spooled_at or 0) >= killed_at for r in later):
            return record
        record = record.with_event(warning).with_warnings(
            [] if BY_US in reason else [warning], until_resubmit=True
        )
        record = steps.stop(record, Status.KILLED, services.settings)
        return replace(record, killed_at=killed_at or None, dag_was_removed=BY_US not in reason)

    return services.dispatcher.update_and_wake(record.name, killed)
