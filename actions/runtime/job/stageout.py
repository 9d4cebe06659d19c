"""Copies a job's outputs to the destination site."""

import contextlib
import functools
import re
import signal
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from . import webdav
from .failure import (
    CANNOT_EXECUTE,
    NO_EXECUTABLE,
    STAGE_OUT,
    STAGE_OUT_FORBIDDEN,
    STAGE_OUT_TIMEOUT,
    TERMINATED,
    TOO_MUCH_OUTPUT,
    Failure,
)
from .framework_report import REPORT_NAME
from .job import Job
from .login import censored, find_token, logins
from .process import failed, run
from .result import check_size
from .shelf import shelf_of
from .stored_files import described
from .transfer_errors import Passing, lasting_code

REMOVAL_TIMEOUT_S = 60


def stage_out(job: Job, outputs: Mapping[str, Path]) -> None:
    """Store all of the files or, as far as the site lets us, none: a failed job's output must not be used."""
    target = job.task["stageout"]
    files = dict(outputs)
    if target["save_logs"]:
        files[f"log/cmsRun_{job.id}.log.tar.gz"] = _packed_logs(job)
    shelf = shelf_of(job)
    stored = [described(job, name, path, **shelf.whereabouts(name)) for name, path in files.items()]
    check_size({**job.report, "outputs": stored})
    begun = []
    try:
        for name, path in files.items():
            begun.append(shelf.url_of(name))
            _copy_patiently(job, path, begun[-1])
    except Failure as failure:
        # After a signal there is no time, and the job may already be running again elsewhere.
        if failure.code != TERMINATED:
            _remove(job, shelf.site, begun)
        raise
    if files:
        job.report["outputs"] = stored
        job.report["message"] = f"{shelf}: {', '.join(files)}"


def _copy_patiently(job: Job, path: Path, url: str) -> None:
    """A pause costs far less than running the job again."""
    target = job.task["stageout"]
    for retries_left in range(target["retries"], -1, -1):
        try:
            with _deadline(target["timeout_s"], url):
                _copy(job, path, url)
            return
        except Passing as error:
            if not retries_left:
                raise
            job.log.note(f"Trying again in {target['retry_pause_s']:g} s: {str(error).splitlines()[0]}")
            time.sleep(target["retry_pause_s"])


def _copy(job: Job, path: Path, url: str) -> None:
    command = job.task["stageout"]["command"]
    if command:
        _call(job, command, {"source": str(path), "destination": url})
        return

    def put(client: webdav.Client) -> None:
        job.log.note(f"Copying {path.name} to {url} with {client.login}")
        if not webdav.put(path, url, client):
            job.log.note("The site gave no checksum to compare")

    _with_any_login(job, url, put)


def _with_any_login(job: Job, url: str, act: Callable[[webdav.Client], None]) -> None:
    """A site that takes no tokens may show it by any error, so any but a full disk leads on to the proxy."""
    target = job.task["stageout"]
    failures = []
    # They are read anew, since HTCondor renews them while the job runs.
    for login in logins(job.environment(), url):
        try:
            act(webdav.Client(login, target["stall_s"], target["token_domains"]))
            return
        except Failure as failure:
            out_of_time = failure.code == STAGE_OUT_TIMEOUT and not isinstance(failure, Passing)
            if out_of_time or failure.code in (TERMINATED, TOO_MUCH_OUTPUT):
                raise
            failures.append(type(failure)(failure.code, f"With {login}: {failure}"))
            job.log.note(str(failures[-1]))
    # The login that has the best chance decides how the job goes on.
    best = min(
        failures, key=lambda found: (not isinstance(found, Passing), found.code == STAGE_OUT_FORBIDDEN)
    )
    raise type(best)(best.code, " ".join(map(str, failures)))


def _remove(job: Job, site: str, urls: Sequence[str]) -> None:
    target = job.task["stageout"]
    give_up = time.monotonic() + min(target["timeout_s"], REMOVAL_TIMEOUT_S)
    for url in urls:
        try:
            with _deadline(max(round(give_up - time.monotonic(), 1), 0.1), url):
                if not target["command"]:
                    _with_any_login(job, url, functools.partial(webdav.delete, url))
                elif target["remove_command"]:
                    _call(job, target["remove_command"], {"destination": url})
        except Failure as failure:
            job.log.note(f"A file of this attempt may be left at {site}: {failure}")
            if failure.code == TERMINATED or time.monotonic() > give_up:
                return


def _call(job: Job, template: Sequence[str], values: Mapping[str, str]) -> None:
    placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
    command = [placeholder.sub(lambda found: values[found[1]], word) for word in template]
    # The environment that the job came with: a release's libraries break the grid tools.
    environment = job.environment()
    token = find_token(environment)
    # A verbose command prints its headers and redirects, so its output does not go straight to the log.
    with tempfile.TemporaryFile(dir=str(job.scratch)) as output:
        try:
            status = run(job, command, environment, streams=(output, output))
        except Failure as failure:
            code = STAGE_OUT if failure.code in (NO_EXECUTABLE, CANNOT_EXECUTE) else failure.code
            raise Failure(code, str(failure)) from None
        finally:
            output.seek(0)
            for line in output:
                job.log.write(censored(line.decode(errors="replace"), token).encode())
    if status:
        message = str(failed(job, f"{command[0]} for {values['destination']}", status, STAGE_OUT))
        lasting = lasting_code(message)
        raise Failure(lasting, message) if lasting else Passing(STAGE_OUT, message)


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
