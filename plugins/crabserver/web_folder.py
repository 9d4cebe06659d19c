"""A task's web folder, made from the store whenever it is asked for, so that it is never out of date."""

import dataclasses
import html
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from plugins.crabserver import missing, probe_log
from plugins.crabserver.status_cache import attempts_of, status_cache
from plugins.crabserver.task_logs import full_log
from worker import clock
from worker.api import TASK_NAME, Artifacts, JobHistory, JobState, Record, Services, WebFile, job_histories
from worker.contracts.frontend import CRABSERVER
from worker.engine.automatic_reruns import reruns_for
from worker.store.results import LOGS, MAIN_LOG, DamagedResult, result_files

STATUS_CACHE = "status_cache.pkl"
TASK_LOG = "twlog.txt"
_MAX_LOG_MB = 200
_TEXT = "text/plain; charset=utf-8"
_JOB_LOG = re.compile(r"job_out\.([0-9-]+)\.([0-9]{1,6})\.txt")


def folder_url(web_url: str, record: Record) -> str:
    return f"{web_url.rstrip('/')}/{record.user}/{record.name}"


def web_file(services: Services, path: str) -> WebFile | None:
    """Serve .../<user>/<task>/<file>. What comes before is left to the proxies in front of us."""
    above = ["", "", "", *path.split("/")]
    name = above.pop()
    if above[-1] == probe_log.FOLDER:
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
    if name == missing.FILE:
        return WebFile(_TEXT, _missing(services, task))
    job_log = _JOB_LOG.fullmatch(name)
    if not job_log and name not in ("", STATUS_CACHE, probe_log.QUOTED, *probe_log.LINKED):
        return None
    record, nodes = services.store.snapshot(task)
    jobs = job_histories(record, nodes)
    if name == STATUS_CACHE:
        again = _to_run_again(services, record, jobs)
        return WebFile("application/octet-stream", iter([status_cache(record, jobs, again)]))
    if name.startswith(probe_log.FOLDER):
        text = probe_log.probe_log(record, jobs, name)
        return WebFile(_TEXT, iter([text])) if text else None
    if not job_log:
        return WebFile("text/html; charset=utf-8", iter([_index(task, jobs).encode()]))
    attempts = attempts_of(jobs[job_log[1]]) if job_log[1] in jobs else []
    if int(job_log[2]) >= len(attempts):
        return None
    attempt = attempts[int(job_log[2])]
    return WebFile(_TEXT, _job_log(services.artifacts.of(task), attempt.result, attempt.message))


def _missing(services: Services, task: str) -> Iterator[bytes]:
    """A generator, so that all reports are read only for a client who has been admitted."""
    yield missing.listing(services, task)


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
    """The log comes from the user's job, so it may have any size."""
    with suppress(DamagedResult):
        for name, chunks in result_files(artifacts, result, LOGS):
            if name == MAIN_LOG:
                yield from islice(chunks, _MAX_LOG_MB)
                if next(chunks, None):
                    yield f"\n== The log is cut at {_MAX_LOG_MB} MB.\n".encode()
                return
    yield f"This attempt left no log. {message}\n".encode()


def _index(task: str, jobs: Mapping[str, JobHistory]) -> str:
    logs = (f"job_out.{job.id}.{n}.txt" for job in jobs.values() for n in range(len(attempts_of(job))))
    items = (
        f'<li><a href="{name}">{name}</a>'
        for name in map(html.escape, (STATUS_CACHE, TASK_LOG, missing.FILE, *logs))
    )
    title = html.escape(task)
    return (
        f"<!DOCTYPE html>\n<title>{title}</title>\n<h1>{title}</h1>\n<ul>\n" + "\n".join(items) + "\n</ul>\n"
    )
