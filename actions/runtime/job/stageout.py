"""Copies a job's outputs to the destination site."""

# ruff: noqa: UP035

import contextlib
import re
import signal
import tarfile
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from . import webdav
from .failure import CANNOT_EXECUTE, NO_EXECUTABLE, STAGE_OUT, STAGE_OUT_TIMEOUT, TERMINATED, Failure
from .framework_report import REPORT_NAME
from .job import Job
from .process import failed, run

REMOVAL_TIMEOUT_S = 60


def stage_out(job: Job, outputs: Mapping[str, Path]) -> None:
    """Store all of the files or, as far as the site lets us, none: a failed job's output must not be used."""
    target = job.task["stageout"]
    files = dict(outputs)
    if target["save_logs"]:
        files[f"log/cmsRun_{job.id}.log.tar.gz"] = _packed_logs(job)
    folder = f"{int(job.id.rpartition('-')[2]) // 1000:04d}"
    begun = []
    try:
        for name, path in files.items():
            url = f"{target['url']}/{folder}/{name}"
            begun.append(url)
            with _deadline(target["timeout_s"], url):
                _copy(job, path, url)
    except Failure as failure:
        # After a signal there is no time, and the job may already be running again elsewhere.
        if failure.code != TERMINATED:
            _remove(job, begun)
        raise
    if files:
        job.report["message"] = f"Stored at {target['site']} in {target['lfn']}/{folder}/: {', '.join(files)}"


def _copy(job: Job, path: Path, url: str) -> None:
    command = job.task["stageout"]["command"]
    if command:
        _call(job, command, {"source": str(path), "destination": url})
    else:
        job.log.note(f"Copying {path.name} to {url}")
        webdav.put(path, url)


def _remove(job: Job, urls: Sequence[str]) -> None:
    target = job.task["stageout"]
    try:
        with _deadline(min(target["timeout_s"], REMOVAL_TIMEOUT_S), "the site"):
            for url in urls:
                if not target["command"]:
                    webdav.delete(url)
                elif target["remove_command"]:
                    _call(job, target["remove_command"], {"destination": url})
    except Failure as failure:
        job.log.note(f"Files of this attempt may be left at {target['site']}: {failure}")


def _call(job: Job, template: Sequence[str], values: Mapping[str, str]) -> None:
    # In the environment that the job came with: a release's libraries break the grid tools.
    placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
    command = [placeholder.sub(lambda found: values[found[1]], word) for word in template]
    try:
        status = run(job, command, job.environment())
    except Failure as failure:
        code = STAGE_OUT if failure.code in (NO_EXECUTABLE, CANNOT_EXECUTE) else failure.code
        raise Failure(code, str(failure)) from None
    if status:
        raise failed(job, f"{command[0]} for {values['destination']}", status, STAGE_OUT)


@contextlib.contextmanager
def _deadline(seconds: float, url: str) -> Iterator[None]:
    def give_up(_number: int, _frame: object) -> None:
        raise Failure(STAGE_OUT_TIMEOUT, f"The transfer to {url} was given up after {seconds:g} s.")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _packed_logs(job: Job) -> Path:
    output = job.scratch / "cmsRun-stdout.log"
    output.write_bytes(job.log.so_far())
    archive = job.scratch / "cmsRun.log.tar.gz"
    with tarfile.open(str(archive), "w:gz", dereference=True) as tar:
        for path in filter(Path.is_file, (output, job.folder / REPORT_NAME)):
            tar.add(str(path), f"{path.stem}-{job.id}{path.suffix}")
    return archive
