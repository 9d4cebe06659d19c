"""The dicts that crabCommand returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from worker.cli.common import reading
from worker.client.fetching import Fetched
from worker.client.view import TaskView
from worker.model.base import LumiRanges
from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.lumi_report import LumiReport
from worker.model.states import Status

Answer = dict[str, Any]


def answer(command: str, options: Mapping[str, Any], values: Sequence[Any], went_well: bool) -> Answer:
    verdict = "SUCCESS" if went_well else "FAILED"
    value = values[0] if values else None
    found: Answer = {"status": verdict}
    if command == "tasks":
        found = {"taskList": [[record.name, record.status.value] for record in values]}
    elif command == "recover":
        found = {"uniquerequestname": value}
    elif isinstance(value, TaskView):
        found = _status(value)
    elif isinstance(value, LumiReport):
        found = _report(value)
    elif isinstance(value, Fetched):
        success = {path.name: "Successfully retrieved" for path in value.files}
        stale = {path.name: "It no longer counts, but was changed and so is left" for path in value.changed}
        found = {"success": success, "failed": value.damaged | stale}
    elif command == "getoutput":
        found = {"xrootd" if options["xrootd"] else "lfn": value}
    return {**found, "commandStatus": verdict}


def _status(view: TaskView) -> Answer:
    record = view.record
    with reading() as client:
        request = client.services.store.request(record.name)
    # Once a task is at a schedd, its status in CRAB's database stays SUBMITTED, unless it is killed.
    at_a_schedd = record.status in (Status.SUBMITTED, Status.COMPLETED, Status.FAILED)
    return {
        "status": record.status.value,
        "dbStatus": "SUBMITTED" if at_a_schedd else record.status.value,
        "dagStatus": record.status.value if at_a_schedd else "FAILED" if record.kill and view.jobs else "",
        "command": "KILL" if record.kill else "SUBMIT",
        "username": record.user,
        "submissionTime": int(record.created),
        "taskFailureMsg": None if at_a_schedd else record.failure,
        "taskWarningMsg": list(record.warnings),
        "statusFailureMsg": "",
        "schedd": record.schedd,
        "collector": request.collector,
        "inputDataset": request.data.dataset,
        "jobsPerStatus": view.counts,
        "jobList": [[job.state.value, job.id] for job in view.jobs.values()],
        "jobs": {job.id: _job(job) for job in view.jobs.values()},
        "publicationEnabled": False,
        "publication": {},
        "publicationFailures": {},
        **dict.fromkeys(("outdatasets", "userWebDirURL", "proxiedWebDir")),
    }


def _job(job: JobHistory) -> Answer:
    attempts = job.attempts
    failed = attempts and job.state in (JobState.FAILED, JobState.COOLOFF)
    return {
        "State": job.state.value,
        "Retries": max(len(attempts) - 1, 0),
        "Restarts": 0,
        "JobIds": [attempt.condor_id for attempt in attempts],
        "SiteHistory": [attempt.site or "Unknown" for attempt in attempts],
        "WallDurations": [attempt.wall_s or 0 for attempt in attempts],
        "ResidentSetSize": [int((attempt.memory_mb or 0) * 1024) for attempt in attempts],
        "TotalUserCpuTimeHistory": [attempt.cpu_user_s or 0 for attempt in attempts],
        "TotalSysCpuTimeHistory": [attempt.cpu_system_s or 0 for attempt in attempts],
        **({"Error": [attempts[-1].exit_code, attempts[-1].message, {}]} if failed else {}),
    }


def _report(found: LumiReport) -> Answer:
    return {
        "processedLumis": _mask(found.processed),
        "notProcessedLumis": _mask(found.missing or {}),
        "numEventsRead": found.events,
    }


def _mask(lumis: LumiRanges) -> dict[str, list[list[int]]]:
    return {str(run): [list(pair) for pair in ranges] for run, ranges in lumis.items()}
