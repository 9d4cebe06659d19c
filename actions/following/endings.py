"""Why a round has left jobs unfinished."""

from actions.following.nodes import Ending
from worker import clock
from worker.api import Ad, JobState, Record, Round, Status
from worker.condor.dags import HELD_BY_POLICY, KILLED, SPOOLING, JobStatus
from worker.model.jobs import StoppedBy


def ending_of(record: Record, round_: Round, dag: Ad | None, errors: str, *, in_doubt: bool) -> Ending:
    """Return what becomes of the jobs that an ended round has left unfinished.

    `errors` is the DAG job's standard error. `in_doubt` says that its event log was not understood.
    """
    if record.kill or was_killed(dag):
        return Ending(
            JobState.FAILED if record.kill is Status.FAILED else JobState.KILLED, "The task was stopped."
        )
    if dag is None:
        return Ending(JobState.FAILED, f"The DAG has vanished from {round_.schedd}, and its results with it.")
    if not round_.token and dag.get("ExitCode") == 0:
        return Ending(JobState.FINISHED, "The adopted DAG ended well; its outputs are wherever it put them.")
    is_held = dag["JobStatus"] == JobStatus.HELD
    if is_held and dag.get("ExitCode") == 2 and dag.get("CRAB_FailedNodeLimit") is not None:
        return Ending(JobState.FAILED, "The round was stopped, because most of its jobs so far had failed.")
    # With the hold signal SIGUSR1, DAGMan removes its jobs on a hold, and does not start again on release.
    # The DAGs of dd6e964 and 9e53611 have that signal, and an operator can set it.
    was_paused = dag.get("LastHoldReasonCode") not in (None, HELD_BY_POLICY, SPOOLING)
    if is_held and was_paused and round_.token and not in_doubt and clock.now() < record.expires:
        return Ending(JobState.FAILED, "A hold of its DAG stopped it.", StoppedBy.HOLD)
    why = errors or dag.get("RemoveReason") or dag.get("HoldReason") or "no reason given"
    return Ending(JobState.FAILED, f"The DAG stopped before this job had ended: {why}")


def was_killed(dag: Ad | None) -> bool:
    return dag is not None and str(dag.get("RemoveReason")).startswith(KILLED)
