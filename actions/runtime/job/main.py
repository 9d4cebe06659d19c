"""Runs one job, and turns whatever happens into its report and its result."""

import contextlib
import importlib
import shutil
import sys
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple, Optional

from . import node
from .failure import INTERNAL, TERMINATED, Failure
from .job import DESCRIPTION, FORMAT, Job, read_body, read_spec
from .log import QUOTE_HEADING, Log
from .outputs import declared_outputs, hand_back
from .place import RESERVED, Place
from .result import check_size, printable, replacing, report_text, saving_log, write_result
from .signals import stoppable

MAX_MESSAGE = 2000


class Call(NamedTuple):
    """The wrapper's arguments."""

    job_id: str
    retry: int
    round: int
    crab_retry: int
    """Counts on from round to round."""
    jobs_file: str


class Steps(NamedTuple):
    run: Callable[[Job], None]
    deliver: Callable[[Job, Mapping[str, Path]], None]


def main(call: Call, place: Place) -> int:
    report: Dict[str, Any] = {"format": FORMAT, "retry": call.retry, "exit_code": 0, "started": time.time()}
    report["returned"] = []
    site = report["site"] = node.site_name()
    starter = node.chirp_contact(place.start) if place.in_pool else []
    with _recording_failure(report):
        task = read_body(place.take("task.json"))
        spec = read_spec(place.take(call.jobs_file), call.job_id, task)
        steps = _steps(task, spec)
        place.take(sys.argv[0])
        job = Job(
            task=task,
            spec=spec,
            retry=call.retry,
            round=call.round,
            sandbox=place.take("sandbox.tar.gz"),
            folder=place.folder,
            scratch=place.scratch,
            found=place.names(),
            variables=_variables(call, place, task, site),
            log=Log(place.scratch / "job_out.txt", task["max_log_kb"] * 1024),
            report=report,
            returned={},
            written={},
            continuations={},
            earlier={},
        )
        with saving_log(job.log, place.result):
            _attempt(job, steps)
        try:
            write_result(place.result, job.log.so_far(), job.returned)
        except OSError as error:
            report["returned"] = []
            _make_room(place)
            write_result(place.result, job.log.so_far(), {})
            raise Failure(INTERNAL, f"The job's files cannot be packed: {error}.") from None
    _write_report(place, {**report, "ended": time.time()})
    code: int = report["exit_code"]
    node.chirp_exit_code(starter, code)
    return (code & 0xFF) or int(code != 0)


def _steps(task: Mapping[str, Any], spec: Mapping[str, Any]) -> Steps:
    """Load only the code that this job needs, and all of it before the wrapper's archive is moved."""

    def load(module: str) -> Any:
        return importlib.import_module(f".{module}", __package__)

    if spec["command"]:
        return Steps(load("shell").run_command, hand_back)
    run = load("cmssw").run_cmssw if task["cmssw"] else load("script").run_plain
    return Steps(run, load("stageout").stage_out if task["stageout"] else hand_back)


def _variables(call: Call, place: Place, task: Mapping[str, Any], site: Optional[str]) -> Dict[str, str]:
    variables = {
        "CRAB_Id": call.job_id,
        "CRAB_Retry": call.crab_retry,
        "CRAB_Reqname": task["name"],
        "CRAB_JOB_JSON": place.scratch / DESCRIPTION,
        "FRONTIER_ID": f"CRAB-{task['name']}",
        "SCRAM_ARCH": task["scram_arch"],
        "BEARER_TOKEN_FILE": node.token_file(task["token"], site, place.start),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def _attempt(job: Job, steps: Steps) -> None:
    where = f"round {job.round}, retry {job.retry}, at {job.report['site']}"
    job.log.note(f"Job {job.id} of {job.task['name']}, {where}, with Python {sys.version.split()[0]}")
    with _recording_failure(job.report), stoppable():
        steps.run(job)
        if not job.spec["command"]:
            declared = declared_outputs(job)
            check_size(job.report)
            if job.spec["keep_outputs"]:
                steps.deliver(job, declared if job.task["transfer_outputs"] else {})
    verdict = job.report.get("message", "").partition("\n" + QUOTE_HEADING)[0]
    if job.report["exit_code"] == TERMINATED:
        job.log.note(
            f"{verdict} The task's status says why, such as for memory or time, and with which code."
        )
    else:
        job.log.note(f"Exit code {job.report['exit_code']}. {verdict}".strip())


def _write_report(place: Place, report: Mapping[str, Any]) -> None:
    def write() -> None:
        with replacing(place.report) as file:
            file.write(report_text(report))

    if not place.in_pool:
        shutil.rmtree(place.scratch, ignore_errors=True)
    try:
        write()
    except OSError:
        _make_room(place)
        write()


def _make_room(place: Place) -> None:
    """A full disk is one of the things to report."""
    for path in place.folder.glob("*"):
        if path.name.startswith((RESERVED, "_condor_")):
            continue
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def _recording_failure(report: Dict[str, Any]) -> Iterator[None]:
    """The first failure is the job's."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Failure):
            with contextlib.suppress(OSError):
                sys.excepthook(type(error), error, error.__traceback__)
            error = Failure(INTERNAL, f"The job wrapper failed: {type(error).__name__}: {error}")
        if not report["exit_code"]:
            report.update(exit_code=error.code, message=printable(str(error))[:MAX_MESSAGE])
