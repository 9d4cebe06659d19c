"""DagmanKiller: ends a task once its schedds show neither a live DAG nor a live job."""

from contextlib import suppress

from actions.following.catch_up import catch_up, is_unknown_to
from worker import clock
from worker.api import (
    LOCAL,
    Action,
    Context,
    Done,
    End,
    Expr,
    Fail,
    RoundState,
    Status,
    Wait,
    all_of,
    any_of,
    equals,
)
from worker.condor.dags import HAS_A_PROCESS, IS_DAG_OR_NODE, IS_LIVE, KILLED, NEVER_SPOOLED, TOKEN, jobs_of
from worker.condor.gateway import ScheddError
from worker.engine.outcome import announce_failures
from worker.errors import LeaseLost
from worker.schedds.task_dags import Found, dags_of_task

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
        has_pool = bool(context.settings.collector)
        dags = dags_of_task(context.services, record, context.request.collector) if has_pool else []
        if catch_up(context.services, record, dags):
            raise LeaseLost("the record was behind")
        _remove_leftovers(context)
        if record.kill is Status.KILLED:
            _kill_by_name(context, dags)
        ends = (round_.ended_at or 0 for round_ in record.rounds if round_.uncollected)
        if (patience_s := max(ends, default=0) + RESULTS_PATIENCE_S - clock.now()) > 0:
            raise Wait("The kill is pending: the jobs' logs are being copied.", seconds=patience_s)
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


def _kill_by_name(context: Context, dags: list[Found]) -> None:
    """Remove what another TaskWorker has submitted under the task's name, and wait until it has ended."""
    services, record = context.services, context.record
    foreign = [(schedd, ad) for schedd, ad in dags if not ad.get(TOKEN) or is_unknown_to(record, ad)]
    named = record.foreign_schedd
    if not (named or record.rounds or record.origin == LOCAL):
        named = context.request.schedd
    schedds = {schedd for schedd, _ in foreign} | ({named} if named else set())
    # Not just by name: a call that arrives late must spare the DAG of a resubmission.
    tokens = [equals(TOKEN, ad[TOKEN]) for _, ad in foreign if ad.get(TOKEN)]
    theirs = all_of(
        equals("CRAB_ReqName", record.name), IS_DAG_OR_NODE, any_of(Expr(f"{TOKEN} =?= undefined"), *tokens)
    )
    is_leaving = False
    for schedd in sorted(schedds, key=lambda schedd: schedd == named):
        if schedd not in services.directory.schedds() and services.directory.location(schedd) is None:
            raise Fail(f"The task is at {schedd}, which is not among this service's schedds.")
        services.condor.remove(schedd, all_of(theirs, IS_LIVE), KILLED)
        if services.condor.query(schedd, all_of(theirs, any_of(IS_LIVE, HAS_A_PROCESS)), ["ClusterId"]):
            is_leaving = True
    if is_leaving:
        raise Wait("The kill is pending: the jobs are leaving the queue.", seconds=2)
