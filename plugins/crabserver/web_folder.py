"""A task's web folder, made from the store at each request, so that it is never out of date.

Besides the jobs' states and logs, it has the log of automatic splitting, from which `crab status` quotes, and
the list of missing input, which `crab` cannot work out from the jobs' states.
"""

import dataclasses
import html
import json
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from plugins.crabserver.clients import clients_of
from plugins.crabserver.fields import SANDBOX_NAME
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.status_cache import attempts_of, status_cache
from plugins.crabserver.store import CRABSERVER
from worker.api import (
    MB,
    TASK_NAME,
    Artifacts,
    DamagedResult,
    JobHistory,
    JobState,
    Record,
    Refuse,
    Services,
    WebFile,
    check_sandbox,
    clock,
    job_histories,
    ledger_of,
    reruns_for,
    result_files,
    work,
)

STATUS_CACHE = "status_cache.pkl"
TASK_LOG = "twlog.txt"
_MAX_LOG_MB = 200
_TEXT = "text/plain; charset=utf-8"
_JOB_LOG = re.compile(r"job_out\.([0-9-]+)\.([0-9]{1,6})\.txt")

MISSING_LIST = "missing.txt"
PROBE = "taskworker/doctor"
"""In the place of <user>/<task>: a folder with which `doctor` tests a route before our tasks take it."""
_DEBUG_FOLDER = "debug"

SPLITTING_FOLDER = "AutomaticSplitting"
QUOTED_SPLITTING_LOG = f"{SPLITTING_FOLDER}/DagLog0.txt"
LINKED_SPLITTING_LOGS = ("AutomaticSplitting_Log0.txt", SPLITTING_FOLDER, f"{SPLITTING_FOLDER}/")


def folder_url(web_url: str, record: Record) -> str:
    return f"{web_url.rstrip('/')}/{record.user}/{record.name}"


def web_file(services: Services, path: str) -> WebFile | None:
    """Serve .../<user>/<task>/<file>. The start of the path is ignored, since a proxy may have added it."""
    above = ["", "", "", *path.split("/")]
    name = above.pop()
    if above[-1] in (SPLITTING_FOLDER, _DEBUG_FOLDER):
        name = f"{above.pop()}/{name}"
    user, task = above[-2:]
    if f"{user}/{task}" == PROBE:
        return WebFile(_TEXT, iter([b"This is `taskworker web`.\n"]))
    record = services.store.get(task) if TASK_NAME.fullmatch(task) else None
    if record is None or (record.user, record.origin) != (user, CRABSERVER):
        return None
    file = _file_of(services, record, name)
    return file and dataclasses.replace(file, owner=services.store.request(task).user.dn)


def _file_of(services: Services, record: Record, name: str) -> WebFile | None:
    task = record.name
    if name == TASK_LOG:
        return WebFile(_TEXT, iter([full_log(services, record)]))
    if name == MISSING_LIST:
        return WebFile(_TEXT, _missing(services, task))
    if name.startswith(f"{_DEBUG_FOLDER}/") and services.settings.of(CrabserverSettings).url:
        return WebFile(_TEXT, _debug_file(services, record, name))
    job_log = _JOB_LOG.fullmatch(name)
    if not job_log and name not in ("", STATUS_CACHE, QUOTED_SPLITTING_LOG, *LINKED_SPLITTING_LOGS):
        return None
    record, nodes = services.store.snapshot(task)
    jobs = job_histories(record, nodes)
    if name == STATUS_CACHE:
        again = _to_run_again(services, record, jobs)
        return WebFile("application/octet-stream", iter([status_cache(record, jobs, again)]))
    if name.startswith(SPLITTING_FOLDER):
        text = probe_log(record, jobs, name)
        return WebFile(_TEXT, iter([text])) if text else None
    if not job_log:
        return WebFile("text/html; charset=utf-8", iter([_index(task, jobs).encode()]))
    attempts = attempts_of(jobs[job_log[1]]) if job_log[1] in jobs else []
    if int(job_log[2]) >= len(attempts):
        return None
    attempt = attempts[int(job_log[2])]
    return WebFile(_TEXT, _job_log(services.artifacts.of(task), attempt.result, attempt.message))


def full_log(services: Services, record: Record) -> bytes:
    """Return the task's log, followed by its warnings and failure in full. The row has them shortened."""
    notes = [f"Warning: {warning}\n" for warning in record.warnings]
    notes += [f"Failure: {record.failure}\n"] if record.failure else []
    return "".join([services.store.log(record.name), *notes]).encode(errors="replace")


def _missing(services: Services, task: str) -> Iterator[bytes]:
    """This is a generator, so that the jobs' reports are read only after the client has been authorised."""
    yield missing_list(services, task)


def _debug_file(services: Services, record: Record, name: str) -> Iterator[bytes]:
    """Yield the configuration, PSet or script that the client has uploaded for crabserver's task page."""
    clients = clients_of(services)
    archive = clients.rest.row(record.name).columns.get("tm_debug_files") or ""
    content = f"The task has no {name}.\n".encode(errors="replace")
    with tempfile.TemporaryDirectory() as folder, suppress(Refuse, tarfile.TarError, EOFError, OSError):
        if re.match(SANDBOX_NAME, archive):
            clients.cache.fetch_sandbox(record.user, archive, path := Path(folder, "archive"))
            check_sandbox(path, services.settings.limits)
            with tarfile.open(path) as tar:
                found = next((m for m in tar if m.isfile() and m.name.lstrip("/") == name), None)
                if file := found and tar.extractfile(found):
                    content = file.read(10 * MB)
    yield content


def _to_run_again(services: Services, record: Record, jobs: Mapping[str, JobHistory]) -> set[str]:
    """Return the failed jobs that get another round, whether the user has asked for it or not."""
    if record.ended or record.kill or clock.now() >= record.expires:
        return set()
    asked = {job_id for request in record.resubmits for job_id in request.job_ids}
    failed = {job.id: job for job in jobs.values() if job.state is JobState.FAILED}
    request = services.store.request(record.name)
    unasked = reruns_for(failed.values(), record, request, services.settings)
    return ((failed.keys() & asked) - {*record.excused}) | unasked.keys()


def _job_log(artifacts: Artifacts, result: str | None, message: str) -> Iterator[bytes]:
    """Yield an attempt's log, cut at _MAX_LOG_MB. The user's job wrote it, so it may have any size."""
    with suppress(DamagedResult):
        for name, chunks in result_files(artifacts, result, "logs"):
            if name == "job_out.txt":
                yield from islice(chunks, _MAX_LOG_MB)
                if next(chunks, None):
                    yield f"\n== The log is cut at {_MAX_LOG_MB} MB.\n".encode()
                return
    yield f"This attempt left no log. {message}\n".encode()


def _index(task: str, jobs: Mapping[str, JobHistory]) -> str:
    logs = (f"job_out.{job.id}.{n}.txt" for job in jobs.values() for n in range(len(attempts_of(job))))
    items = (
        f'<li><a href="{name}">{name}</a>'
        for name in map(html.escape, (STATUS_CACHE, TASK_LOG, MISSING_LIST, *logs))
    )
    title = html.escape(task)
    return (
        f"<!DOCTYPE html>\n<title>{title}</title>\n<h1>{title}</h1>\n<ul>\n" + "\n".join(items) + "\n</ul>\n"
    )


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


def probe_log(record: Record, jobs: Mapping[str, JobHistory], name: str) -> bytes | None:
    """Return the log. `crab status` prints lines 2, 5 and 6 of QUOTED_SPLITTING_LOG, from the word PreDAG
    on."""
    probes = [job for job in jobs.values() if job.round.stage == "probe"]
    stages = {round_.plan: round_ for round_ in reversed(record.rounds) if round_.stage != "probe"}
    later = [f"{round_.size} {round_.stage} job(s): {round_.reason}" for round_ in reversed(stages.values())]
    if not probes or (name == QUOTED_SPLITTING_LOG and not (later or record.ended)):
        return None
    finished = [job.last_attempt for job in probes if job.state is JobState.FINISHED and job.last_attempt]
    events, seconds = sum(a.events or 0 for a in finished), sum(a.wall_s or 0 for a in finished)
    head = [
        record.name,
        f"{len(finished)} of {len(probes)} probe job(s) have finished",
        "Their logs are job_out.<id>.<attempt>.txt in the task's folder",
        "",
        f"They processed {events:,} event(s) in {seconds:.0f} s",
        later[0] if later else "No jobs have been sized from them",
    ]
    lines = [f"PreDAG {' '.join(line.split())}" if line else "" for line in head] + later[1:]
    for job in probes:
        failed = job.last_attempt if job.state is JobState.FAILED else None
        why = f" with exit code {failed.exit_code}: {failed.message}" if failed else ""
        lines.append(f"\nJob {job.id}: {job.state}{why} {job.node.note}".rstrip())
    return "\n".join([*lines, ""]).encode(errors="replace")
