"""Stops the single jobs that a user has killed."""

from actions.following.layout1 import has_layout_1
from actions.following.nodes import UNFINISHED
from actions.following.sighting import Sighting
from actions.runtime.judge import KILLED_BY_USER
from worker.api import Expr, JobState, Record, Round, Services, all_of
from worker.condor.dags import (
    IS_LIVE,
    IS_NODE,
    KILLED_JOBS,
    KILLED_JOBS_SENT,
    JobStatus,
    dag_of,
    jobs_of,
    killed_jobs_text,
)
from worker.condor.writer import literal
from worker.model.id_ranges import from_ranges
from worker.model.progress import ids_with


def to_be_stopped(record: Record, round_: Round) -> set[str]:
    return from_ranges(record.killed_jobs) & ids_with(round_, *UNFINISHED) if record.killed_jobs else set()


def stop_killed_jobs(services: Services, record: Record, round_: Round, snapshot: Sighting) -> None:
    """Stop the jobs that the user has killed. This is safe to repeat; the journal shows when they end.

    A job in the queue is removed. For one that is not, the ids go into the DAG's ad and DAGMan is restarted,
    because it reads them only when it starts. Its other jobs keep running meanwhile.
    """
    if record.kill or not (killed := to_be_stopped(record, round_)):
        return
    assert round_.schedd
    condor, schedd, listed = services.condor, round_.schedd, killed_jobs_text(killed)
    queued = [i for i in listed.split() if i in snapshot.queued]
    if any(snapshot.queued[i]["JobStatus"] != JobStatus.REMOVED for i in queued):
        these = Expr(f"member(CRAB_Id, {literal(queued)})")
        condor.remove(schedd, all_of(jobs_of(record, round_), IS_NODE, IS_LIVE, these), KILLED_BY_USER)
    if snapshot.dag is None or has_layout_1(round_):
        return
    waiting = ids_with(round_, JobState.UNSUBMITTED, JobState.COOLOFF) - snapshot.queued.keys()
    if waiting.intersection(listed.split()) - set(str(snapshot.dag.get(KILLED_JOBS_SENT)).split()):
        dag = dag_of(record, round_)
        condor.edit(schedd, dag, KILLED_JOBS, listed)
        condor.restart(schedd, all_of(dag, Expr("JobStatus == 2")))
        condor.edit(schedd, dag, KILLED_JOBS_SENT, listed)
