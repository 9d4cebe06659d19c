"""A task's web folder, made from the store whenever it is asked for, so that it is never out of date."""

import dataclasses
import html
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from plugins.crabserver.cursor import CRABSERVER
from plugins.crabserver.missing import MISSING_LIST, missing_list
from plugins.crabserver.probe_log import (
    LINKED_SPLITTING_LOGS,
    QUOTED_SPLITTING_LOG,
    SPLITTING_FOLDER,
    probe_log,
)
from plugins.crabserver.status_cache import attempts_of, status_cache
from worker.api import (
    TASK_NAME,
    Artifacts,
    DamagedResult,
    JobHistory,
    JobState,
    Record,
    Services,
    WebFile,
    clock,
    job_histories,
    reruns_for,
    result_files,
)

STATUS_CACHE = "status_cache.pkl"
TASK_LOG = "twlog.txt"
_MAX_LOG_MB = 200
_TEXT = "text/plain; charset=utf-8"
_JOB_LOG = re.compile(r"job_out\.([0-9-]+)\.([0-9]{1,6})\.txt")


def folder_url(web_url: str, record: Record) -> str:
    return f"{web_url.rstrip('/')}/{record.user}/{record.name}"


def web_file(services: Services, path: str) -> WebFile | None:
    """Serve .../<user>/<task>/<file>. The start of the path is ignored, since a proxy may have added it."""
    above = ["", "", "", *path.split("/")]
    name = above.pop()
    if above[-1] == SPLITTING_FOLDER:
        name = f"{above.pop()}/{name}"
    user, task = above[-2:]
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


def _to_run_again(services: Services, record: Record, jobs: Mapping[str, JobHistory]) -> set[str]:
    """Return the failed jobs that get another round, whether the user has asked for it or not."""
    if record.ended or record.kill or clock.now() >= record.expires:
        return set()
    asked = {job_id for wish in record.resubmits for job_id in wish.job_ids}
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
