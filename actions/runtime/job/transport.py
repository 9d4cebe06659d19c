"""Copies, fetches, renames and removes one file at a storage site: by WebDAV, by commands or in a folder."""

import functools
import re
import tempfile
from typing import Callable, Mapping, Sequence, TypeVar

from . import mounted, webdav
from .failure import (
    CANNOT_EXECUTE,
    NO_EXECUTABLE,
    STAGE_OUT,
    STAGE_OUT_FORBIDDEN,
    STAGE_OUT_TIMEOUT,
    TERMINATED,
    TOO_MUCH_OUTPUT,
    Failure,
    TransientError,
    permanent_error_code,
)
from .job import Job
from .paths import Path
from .process import failed, run
from .webdav import censored, find_token, logins

T = TypeVar("T")


def copy(job: Job, path: Path, url: str) -> None:
    if job.task["stageout"]["folder"]:
        mounted.copy(job, path, url)
        return
    command = job.task["stageout"]["command"]
    if command:
        _call(job, command, {"source": str(path), "destination": url})
        return

    def put(client: webdav.Client) -> None:
        job.log.note(f"Copying {path.name} to {url} with {client.login}")
        if not webdav.put(path, url, client):
            job.log.note("The site gave no checksum to compare")

    _with_any_login(job, url, put)


def fetch(job: Job, url: str, path: Path) -> None:
    command = job.task["stageout"]["command"]
    if command:
        _call(job, command, {"source": url, "destination": str(path)})
    else:
        job.log.note(f"Fetching {url}")
        _with_any_login(job, url, functools.partial(webdav.get, url, path))


def rename(job: Job, url: str, new_url: str) -> None:
    command = job.task["stageout"]["rename_command"]
    if job.task["stageout"]["command"]:
        _call(job, command, {"source": url, "destination": new_url})
    elif not rename_if_there(job, url, new_url):
        raise TransientError(STAGE_OUT, f"{url} is gone, and cannot be renamed.")


def rename_if_there(job: Job, url: str, new_url: str) -> bool:
    """Return whether the file existed. A rename command can say that it did not only by failing."""
    if job.task["stageout"]["folder"]:
        return mounted.rename_if_there(job, url, new_url)
    if not job.task["stageout"]["command"]:
        return _with_any_login(job, url, functools.partial(webdav.move, url, new_url))
    job.log.note("The next command renames an earlier run's file. It is expected to fail if there is none")
    try:
        rename(job, url, new_url)
    except TransientError:
        return False
    return True


def remove(job: Job, url: str) -> None:
    if job.task["stageout"]["folder"]:
        mounted.remove(job, url)
    elif job.task["stageout"]["command"]:
        _call(job, job.task["stageout"]["remove_command"], {"destination": url})
    else:
        _with_any_login(job, url, functools.partial(webdav.delete, url))


def _with_any_login(job: Job, url: str, act: Callable[[webdav.Client], T]) -> T:
    """Try the token, and then the proxy.

    A site that takes no tokens may answer with any error. So the proxy is tried after every failure, except a
    full disk, the transfer's deadline and a stop signal.
    """
    target = job.task["stageout"]
    failures = []
    # The credentials are read for each request, because HTCondor renews them while the job runs.
    for login in logins(job.environment(), url):
        try:
            return act(webdav.Client(login, target["stall_s"], target["token_domains"]))
        except Failure as failure:
            out_of_time = failure.code == STAGE_OUT_TIMEOUT and not isinstance(failure, TransientError)
            if out_of_time or failure.code in (TERMINATED, TOO_MUCH_OUTPUT):
                raise
            failures.append(type(failure)(failure.code, f"With {login}: {failure}"))
            job.log.note(str(failures[-1]))
    # Raise the most hopeful failure: a transient one if there is any, and denied access last.
    best = min(
        failures, key=lambda found: (not isinstance(found, TransientError), found.code == STAGE_OUT_FORBIDDEN)
    )
    raise type(best)(best.code, " ".join(map(str, failures)))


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
        permanent = permanent_error_code(message)
        raise Failure(permanent, message) if permanent else TransientError(STAGE_OUT, message)
