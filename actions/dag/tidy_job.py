"""The small scheduler-universe job that frees spool folders."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from actions.dag.files import runtime_file
from worker.api import Expr, Services
from worker.condor.gateway import HERE
from worker.condor.writer import describe
from worker.model.ads import SubmitCommands

TIDIES = "CRAB_TidiesSpool"
"""The mark in its ad."""
SCRIPT, LIST = "tidy.sh", "tidy.txt"

TIDY_JOB: SubmitCommands = {
    "universe": "scheduler",
    "initialdir": HERE,
    "executable": f"{HERE}/{SCRIPT}",
    "should_transfer_files": "YES",
    "transfer_input_files": LIST,
    "leave_in_queue": Expr("false"),
    "MY.Requirements": True,
    f"MY.{TIDIES}": True,
}


def submit_tidy_job(services: Services, schedd: str, lines: Iterable[str]) -> None:
    # Remove earlier tidying jobs that are held for lack of files. Either the files never came, or the schedd
    # restarted just as the job ended, and started it again.
    left_over = Expr(f"{TIDIES} =?= true && time() - QDate > 600 && JobStatus == 5")
    services.condor.remove(schedd, left_over, "It has no files")
    with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
        Path(folder, LIST).write_text("".join(lines), encoding="utf-8")
        Path(folder, SCRIPT).write_bytes(runtime_file(SCRIPT))
        Path(folder, SCRIPT).chmod(0o755)
        with services.condor.submit(schedd, f"{describe(TIDY_JOB)}queue\n", Path(folder)) as submission:
            submission.spool()
