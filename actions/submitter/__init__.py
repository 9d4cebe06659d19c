"""DagmanSubmitter: gets exactly one DAG of a round running, by submit, commit and spool."""

import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from actions.dag import names
from actions.dag.bundle import runtime_file
from actions.dag.dag_job import for_submission
from actions.submitter.earlier import adopt_foreign, check_recovered_tasks, resolve_commit, submitted
from actions.submitter.seating import take_dag_slot
from worker.api import (
    CREDENTIALS,
    DAG,
    SUBMISSION,
    Action,
    Context,
    Done,
    Fail,
    Record,
    RoundState,
    Wait,
    all_of,
    equals,
)
from worker.condor.dags import NEVER_SPOOLED, TOKEN
from worker.condor.gateway import ScheddError
from worker.errors import LeaseLost
from worker.store.sandbox import sandbox_of


class DagmanSubmitter(Action):
    needs = (DAG,)
    makes = (SUBMISSION,)

    def run(self, context: Context) -> Done:
        if context.record.unsent_round is None:
            return Done("There is no round to submit.")
        number = context.round.number
        if context.round.state is RoundState.COMMITTED and (recovered := resolve_commit(context, number)):
            return recovered
        check_recovered_tasks(context)
        token = secrets.token_hex(12)
        # Store the new token before any schedd sees it, and retire the previous try's token.
        schedd = take_dag_slot(
            context, number, lambda record: record.without_token(number).with_round(number, token=token)
        )
        if adopted := adopt_foreign(context, number):
            return adopted
        with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
            description = _write_spool_files(context, number, Path(folder))
            return _submit(context, number, schedd, token, description, Path(folder))


def _write_spool_files(context: Context, number: int, folder: Path) -> str:
    """Gather the files to be spooled, and return the DAG job's description."""
    round_, services = context.record.rounds[number], context.services
    if not (round_.bundle and round_.description and round_.schedd and round_.token):
        raise Fail("No DAG has been built: the chain needs DagmanCreator before DagmanSubmitter.")
    context.artifacts.get_file(round_.bundle, folder / names.BUNDLE)
    if sandbox := sandbox_of(context.request, context.record):
        context.artifacts.get_file(sandbox, folder / names.SANDBOX)
    (folder / names.BOOTSTRAP).write_bytes(runtime_file(names.BOOTSTRAP))
    (folder / names.BOOTSTRAP).chmod(0o755)
    proxy = (
        services.plugin(CREDENTIALS, context.settings.credentials.plugin).obtain(context.request.user).proxy
    )
    if proxy:
        shutil.copy(proxy, folder / names.PROXY)
    setup = (services.directory.location(round_.schedd) or {}).get("RemoteCondorSetup", "")
    common = context.artifacts.get(round_.description).decode()
    description = for_submission(common, context, round_.token, setup, has_proxy=proxy is not None)
    (folder / names.DESCRIPTION).write_text(description, encoding="utf-8")
    return description


def _submit(context: Context, number: int, schedd: str, token: str, description: str, folder: Path) -> Done:
    kept = context.artifacts.put(description.encode())
    context.log.info(f"{names.DESCRIPTION}:\n{description}")
    started = time.monotonic()
    try:
        with context.services.condor.submit(schedd, description, folder) as submission:
            cluster = submission.cluster
            context.task.update(lambda record: _commit(record, number, token, cluster, kept))
            submission.spool()
    except (ScheddError, LeaseLost):
        _remove_uncommitted(context, number, schedd, token)
        raise
    stats = context.services.stats.success(schedd, cluster, time.monotonic() - started)
    context.log.info("ScheddStats", schedd=schedd, summary=stats.summary)
    return Done(
        f"Submitted round {number} to {schedd} as cluster {cluster}.",
        change=lambda record: submitted(record, number),
    )


def _commit(record: Record, number: int, token: str, cluster: int, description: str) -> Record:
    round_ = record.rounds[number]
    if record.kill or round_.state is not RoundState.PLANNED or round_.token != token:
        raise LeaseLost("the round can no longer be committed")
    return record.with_round(number, state=RoundState.COMMITTED, cluster=cluster, description=description)


def _remove_uncommitted(context: Context, number: int, schedd: str, token: str) -> None:
    """Try to remove a DAG that was submitted but not committed. If that fails, SweepStrays removes it."""
    if context.record.rounds[number].state is RoundState.PLANNED:
        with suppress(LeaseLost):
            context.task.update(lambda record: record.without_token(number))
        with suppress(ScheddError, Wait):
            context.services.condor.remove(
                schedd, all_of(equals(TOKEN, token), NEVER_SPOOLED), "Never committed"
            )
