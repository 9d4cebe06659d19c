"""crabCommand: runs one of our commands, which prints as usual, and returns the dict that CRAB would."""

import getpass
import io
import logging
import os
import pickle
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from redis import RedisError

from worker.cli.common import reading
from worker.cli.main import taskworker
from worker.cli.multicrab.stand_ins import LOGGER, crab_error, install, load_configuration
from worker.client.fetch import Fetched
from worker.client.names import REQUEST_CACHE, request_name
from worker.client.view import TaskView
from worker.errors import Refuse, TaskWorkerError
from worker.model import work as works
from worker.model.base import LumiRanges
from worker.model.history import JobHistory
from worker.model.job_report import OutputFile, ReturnedFile
from worker.model.jobs import JobState
from worker.model.ledger import Accepted, LumiReport
from worker.model.lumis import overlap, union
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
    ledger = found.ledger
    dataset = ledger.tasks[0].input.dataset
    held = [file.lumis for file in (*dataset.files, *dataset.excluded)]
    return {
        "numFilesProcessed": len(works.files_of(ledger.covered)),
        "numEventsRead": found.events,
        "numEventsWritten": {"EDM": sum(map(_edm_events, ledger.accepted)), "TFile": 0, "FAKE": 0},
        "inputDatasetLumis": _mask(union(held)),
        "inputDatasetDuplicateLumis": _mask(overlap(held)),
        "lumisToProcess": _mask(works.lumis_of(ledger.selected)),
        "processedLumis": _mask(found.processed),
        "notProcessedLumis": _mask(found.missing or {}),
        "outputFilesDuplicateLumis": _mask(overlap(works.lumis_of(one.read) for one in ledger.accepted)),
        "outputDatasetsLumis": {},
        "outputDatasetsNumEvents": {},
    }


def _edm_events(attempt: Accepted) -> int:
    """Only cmsRun's output modules count the events that they write."""
    files: list[OutputFile | ReturnedFile] = [*attempt.report.outputs, *(attempt.report.returned or ())]
    return sum(file.events or 0 for file in files)


def _mask(lumis: LumiRanges) -> dict[str, list[list[int]]]:
    return {str(run): [list(pair) for pair in ranges] for run, ranges in lumis.items()}


_KNOWN = ("submit", "status", "resubmit", "recover", "kill", "getoutput", "getlog", "report", "tasks")


def crabCommand(command: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Do as CRABAPI.RawCommand.crabCommand does, with its arguments, dicts and exceptions."""
    words: list[Any] = []
    for key, value in kwargs.items():
        if value is not None and value is not False:
            words += [f"--{key}"] if value is True else [f"--{key}", value]
    return exec_raw(command, [*words, *args])


def install_stand_ins() -> None:
    """Make CRAB's modules importable in this process, with our crabCommand in CRABAPI.RawCommand."""
    install({"crabCommand": crabCommand, "execRaw": exec_raw})


def exec_raw(command: str, args: Sequence[Any]) -> dict[str, Any]:
    if "CRABClient" not in sys.modules and find_spec("CRABClient") is None:
        install_stand_ins()
    if command not in _KNOWN:
        raise crab_error("BadArgument", f"There is no command {command} here, only {', '.join(_KNOWN)}.")
    words = [",".join(map(str, word)) if isinstance(word, list | tuple) else str(word) for word in args]
    try:
        with _as_loud_as_asked():
            if command == "submit":
                return _submit(args, words)
            if command == "tasks":
                words = ["--user", getpass.getuser(), "--limit", "0", *words]
            context = _parsed(command, words)
            return answer(command, context.params, *_invoke(context))
    except click.UsageError as error:
        raise crab_error("BadArgument", error.format_message()) from None
    except Refuse as error:
        raise crab_error("TaskNotFound" if error.code == "unknown_task" else "Configuration", error) from None
    except RedisError as error:
        raise crab_error("RESTCommunication", f"Redis cannot be used: {error}") from None
    except TaskWorkerError as error:
        raise crab_error("CommandFailed", error) from None


@contextmanager
def _as_loud_as_asked() -> Iterator[None]:
    if logging.getLogger(LOGGER).level <= logging.INFO:
        yield
        return
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def _parsed(name: str, words: list[str]) -> click.Context:
    command = taskworker.get_command(click.Context(taskworker), name)
    assert command
    return command.make_context(name, words, obj=[])


def _invoke(context: click.Context) -> tuple[list[Any], bool]:
    """Return what the client gave the command, and whether all went well."""
    with context, suppress(SystemExit):
        context.command.invoke(context)
        return context.obj, True
    return context.obj, False


def _submit(args: Sequence[Any], words: list[str]) -> dict[str, Any]:
    """Submit, and make the project folder as CRAB does, since scripts find their tasks again by it."""
    from worker.cli.submit import DEFAULT_FILE, files_and_overrides

    objects = {word: arg for word, arg in zip(words, args, strict=True) if hasattr(arg, "listSections_")}
    context = _parsed("submit", words)
    files, overrides = files_and_overrides(context.params["words"])
    given, *others = [*context.params["configs"], *files] or [DEFAULT_FILE]
    if others:
        raise Refuse("crabCommand submits one configuration at a time.")
    if given not in objects and not os.path.isfile(given):
        raise Refuse(f"The configuration file {given} does not exist.")
    config = objects[given] if given in objects else load_configuration(given)
    general = getattr(config, "General", None)
    area, request = (
        overrides.get(f"General.{key}", getattr(general, key, None)) for key in ("workArea", "requestName")
    )
    area = Path(area or os.environ.get("CRAB_WORKING_AREA", "."))
    if request and (area / f"crab_{request}").exists():
        # This is what lets a script be run twice without submitting everything twice.
        raise crab_error(
            "Config", f"Working area '{area / f'crab_{request}'}' already exists. Change the requestName."
        )
    if not request:
        overrides["General.requestName"] = time.strftime("%Y%m%d_%H%M%S")
    # CRAB's --wait lasts only until the task is submitted.
    context.params.update(
        configs=(config,), words=[f"{key}={value}" for key, value in overrides.items()], wait=False
    )
    [name], _ = _invoke(context)
    folder = area / f"crab_{request_name(name)}"
    if not context.params["dryrun"]:
        (folder / "results").mkdir(parents=True, exist_ok=True)
        (folder / REQUEST_CACHE).write_bytes(pickle.dumps({"RequestName": name}, protocol=0))
    return {"requestname": folder.name, "uniquerequestname": name, "commandStatus": "SUCCESS"}
