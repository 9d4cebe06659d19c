"""Finds the attempts that no POST script has judged, since their DAG stopped first."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from actions.runtime.postjob import read_report
from worker.model import exit_codes

_EVENT = re.compile(r"(00[01]) \(0*(\d+)\.")
_NODE = re.compile(r"\s+DAG Node: Job([\d-]+)$")
_SUBMITTED = "000"


def last_started(events: Iterable[str]) -> dict[str, str]:
    """From the lines of DAGMan's event log, return the HTCondor id under which each job last began to run."""
    job_of: dict[str, str] = {}
    started: dict[str, str] = {}
    submitted = ""
    for line in events:
        if event := _EVENT.match(line):
            if event[1] == _SUBMITTED:
                submitted = event[2]
            elif event[2] in job_of:
                started[job_of[event[2]]] = f"{event[2]}.0"
        elif submitted and (node := _NODE.match(line)):
            job_of[submitted], submitted = node[1], ""
    return started


def attempt_from(report: Path | None, retry: int, condor_id: str) -> dict[str, Any]:
    """Return what the journal would hold."""
    own = read_report(str(report)) if report else None
    silent = {"exit_code": exit_codes.OTHER_REMOVAL, "message": "The job was stopped together with its DAG."}
    return {**(own or silent), "retry": retry, "condor_id": condor_id, "result": None}
