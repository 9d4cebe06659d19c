"""Tells users which input is not in the outputs. `crab` cannot, since it knows only the jobs' states."""

import json

from worker.api import Record, Services, ledger_of, work

MISSING_LIST = "missing.txt"


def missing_input_warning(record: Record, folder_url: str | None) -> str:
    listed = f" {folder_url}/{MISSING_LIST} lists what is missing." if folder_url else ""
    return (
        f"Finished job(s) {record.incomplete_jobs[:200]} did not read all their input, and `crab resubmit` "
        f"will not run them again.{listed} `crab recover` takes their lumis only if the task is split by "
        "lumi. Files can be the Data.userInputFiles of a new task."
    )


def missing_list(services: Services, name: str) -> bytes:
    ledger = ledger_of(services, name)
    lines = (
        f"{source.file or source.job or 'generated'} {'all' if lumis == work.WHOLE else json.dumps(lumis)}"
        for source, lumis in sorted(ledger.missing.items())
    )
    return "\n".join([ledger.verdict(), *lines, ""]).encode(errors="replace")
