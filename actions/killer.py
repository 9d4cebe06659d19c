"""DagmanKiller: ends a task once its schedds show neither a live DAG nor a live job."""

from contextlib import suppress

from actions.following.catch_up import catch_up
from worker import clock
from worker.api import (
    LOCAL,
    Action,
    Context,
    Done,
    End,
    Fail,
    RoundState,
    Status,
    Wait,
    all_of,
    any_of,
    equals,
)
from worker.condor.dags import HAS_A_PROCESS, IS_LIVE, KILLED, NEVER_SPOOLED, TOKEN, jobs_of
from worker.condor.gateway import ScheddError
from worker.engine.outcome import announce_failures
from worker.errors import LeaseLost
from worker.schedds.task_dags import dags_of_task

RESULTS_PATIENCE_S = 5
"""Results that take longer are copied after the kill is confirmed."""


class DagmanKiller(Action):
    makes = ()
    last = True

    def run(self, context: Context) -> Done:
        record, condor = context.record, context.services.condor
        silent = []
        reason = KILLED if record.kill is Status.KILLED else "The task has failed"
        for round_ in record.live_rounds:
            assert round_.schedd
            try:
                condor.remove(round_.schedd, all_of(jobs_of(record, round_), IS_LIVE), reason)
            except ScheddError:
                silent.append(round_.schedd)
        # Each poll repeats the removal. When a round's jobs are gone, the poll ends it and wakes this step.
        if silent:
            raise Wait(
                f"The kill is pending: {', '.join(silent)} does not answer. It is carried out when it does."
            )
        if record.live_rounds:
            raise Wait("The kill is pending: the jobs are leaving the queue.")
        if context.settings.collector and catch_up(
            context.services, record, dags_of_task(context.services, record, context.request.collector)
        ):
            raise LeaseLost("the record was behind")
        _remove_leftovers(context)
        ends = (round_.ended_at or 0 for round_ in record.rounds if round_.uncollected)
        if (patience_s := max(ends, default=0) + RESULTS_PATIENCE_S - clock.now()) > 0:
            raise Wait("The kill is pending: the jobs' logs are being copied.", seconds=patience_s)
        if not record.rounds and record.origin != LOCAL and context.request.schedd:
            _kill_by_name(context, context.request.schedd)
        announce_failures(context, context.histories().values())
        return End("No DAG or job of the task is live.", status=record.kill or Status.KILLED)


def _remove_leftovers(context: Context) -> None:
    """Remove the held DAGs of ended rounds, and uncommitted DAGs.

    They cannot run, so do not wait for them.
    """
    record = context.record
    for schedd in {round_.schedd for round_ in record.rounds if round_.schedd}:
        ended = [
            jobs_of(record, r)
            for r in record.rounds
            if r.schedd == schedd and r.state is RoundState.ENDED and record.kill is Status.KILLED
        ]
        uncommitted = [all_of(equals(TOKEN, token), NEVER_SPOOLED) for token in record.retired_tokens]
        if ended or uncommitted:
            with suppress(ScheddError):
                context.services.condor.remove(schedd, all_of(any_of(*ended, *uncommitted), IS_LIVE), KILLED)


def _kill_by_name(context: Context, schedd: str) -> None:
    """Kill a task that only the front end knows, such as one that another TaskWorker submitted."""
    services = context.services
    if schedd not in services.directory.schedds() and services.directory.location(schedd) is None:
        raise Fail(f"The task is at {schedd}, which is not among this service's schedds.")
    named = equals("CRAB_ReqName", context.record.name)
    services.condor.remove(schedd, all_of(named, IS_LIVE), KILLED)
    if services.condor.query(schedd, all_of(named, any_of(IS_LIVE, HAS_A_PROCESS)), ["ClusterId"]):
        raise Wait("The kill is pending: the jobs are leaving the queue.", seconds=2)
