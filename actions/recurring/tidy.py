"""Frees the spool folders of DAGs whose results are stored.

No call deletes a file at a schedd, so a small job does it there. The DAGs stay in the queue.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from actions.dag import names
from actions.dag.bundle import runtime_file
from actions.following.results import STORED
from actions.following.strangers import with_tokens
from worker.api import MB, Ad, Expr, Record, RecurringAction, Services, Settings, all_of
from worker.condor.dags import COLLECTED, IS_DAG, TOKEN
from worker.condor.gateway import HERE
from worker.condor.writer import describe
from worker.engine.each_task import only_this_task
from worker.model.ads import SubmitCommands

TIDIED, TIDIES = "CRAB_RoundTidied", "CRAB_TidiesSpool"
SCRIPT, LIST = "tidy.sh", "tidy.txt"
TIDIED_PER_RUN = 200
WORTH_A_JOB = MB
LOG_BYTES = 10_000
"""The guessed size of an attempt's logs."""

_TIDY_JOB: SubmitCommands = {
    "universe": "scheduler",
    "initialdir": HERE,
    "executable": f"{HERE}/{SCRIPT}",
    "should_transfer_files": "YES",
    "transfer_input_files": LIST,
    "leave_in_queue": Expr("false"),
    "MY.Requirements": True,
    f"MY.{TIDIES}": True,
}


class TidySpools(RecurringAction):
    """HTCondor has no call that deletes a spooled file, so a small job at the schedd does it."""

    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return services.directory.listed()

    def run(self, services: Services, subject: str) -> None:
        if services.stats.get(subject).unreachable:
            return
        untidy = all_of(IS_DAG, Expr(f"{COLLECTED} =?= true && {TIDIED} =!= true"))
        ads = services.condor.query(subject, untidy, [TOKEN, "CRAB_ReqName", "Iwd", "TransferInputSizeMB"])
        known = {
            record.name: record for record in services.store.get_many({ad["CRAB_ReqName"] for ad in ads})
        }
        done = [ad for ad in ads if ad["CRAB_ReqName"] in known and _is_stored(known[ad["CRAB_ReqName"]], ad)]
        lines: list[str] = []
        for ad in done[:TIDIED_PER_RUN]:
            with only_this_task(services, ad["CRAB_ReqName"], "Its spool folder was not freed"):
                lines += _tidy_list(services, known[ad["CRAB_ReqName"]], ad)
        if lines:
            _submit_tidy_job(services, subject, lines)
        if done:
            tokens = with_tokens([ad[TOKEN] for ad in done[:TIDIED_PER_RUN]])
            services.condor.edit(subject, all_of(IS_DAG, tokens), TIDIED, True)


def _is_stored(record: Record, dag: Ad) -> bool:
    """Whether the record has the DAG's results. The DAG's mark is not enough, as Redis may be restored."""
    return any(r.token == dag.get(TOKEN) and not r.watched and not r.uncollected for r in record.rounds)


def _tidy_list(services: Services, record: Record, dag: Ad) -> Iterator[str]:
    number = next(round_.number for round_ in record.rounds if round_.token == dag[TOKEN])
    nodes = services.store.nodes(record.name, [number]).get(number, {})
    stored = [
        (job_id, attempt) for job_id, node in nodes.items() for attempt in node.attempts if attempt.result
    ]
    size = sum(LOG_BYTES + (attempt.output_bytes or 0) for _, attempt in stored)
    if size + (dag.get("TransferInputSizeMB") or 0) * MB >= WORTH_A_JOB:
        yield f"folder {dag['Iwd']}\n"
        yield from (
            f"{names.result(i, attempt.retry)} {STORED.format(attempt.result)}" for i, attempt in stored
        )


def _submit_tidy_job(services: Services, schedd: str, lines: list[str]) -> None:
    # Remove earlier tidying jobs that are held for lack of files. Either the files never came, or the schedd
    # restarted just as the job ended, and started it again.
    left_over = Expr(f"{TIDIES} =?= true && time() - QDate > 600 && JobStatus == 5")
    services.condor.remove(schedd, left_over, "It has no files")
    with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
        Path(folder, LIST).write_text("".join(lines), encoding="utf-8")
        Path(folder, SCRIPT).write_bytes(runtime_file(SCRIPT))
        Path(folder, SCRIPT).chmod(0o755)
        with services.condor.submit(schedd, f"{describe(_TIDY_JOB)}queue\n", Path(folder)) as submission:
            submission.spool()
