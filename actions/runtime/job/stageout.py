"""Stores a job's outputs at a site: either all of them or none. They replace those of any earlier run."""

import contextlib
import functools
import os
import signal
import tarfile
import time
from pathlib import Path
from typing import Callable, Dict, Iterator, Mapping, Sequence

from . import transport
from .failure import STAGE_OUT_TIMEOUT, TERMINATED, Failure
from .framework_report import REPORT_NAME
from .job import Job
from .outputs import continuation, numbered
from .result import check_size
from .shelf import Destination, destination_of
from .signals import uninterrupted
from .stored_files import describe_stored
from .transfer_errors import Passing

CLEANUP_S = 60
CLEANUP_WHEN_STOPPED_S = 3
MAX_CONTINUATIONS = 999


def stage_out(job: Job, outputs: Mapping[str, Path]) -> None:
    files = dict(outputs)
    if job.task["stageout"]["save_logs"]:
        files[f"log/cmsRun_{job.id}.log.tar.gz"] = _packed_logs(job)
    destination = destination_of(job)
    stored = [describe_stored(job, name, path, **destination.location(name)) for name, path in files.items()]
    check_size({**job.report, "outputs": stored})
    _Upload(job, destination).store(files)
    if files:
        job.report["outputs"] = stored
        job.report["message"] = f"{destination}: {', '.join(files)}"


class _Upload:
    """Copies every file to a hidden name and checks it. Only then do the files get their final names.

    An earlier run's file is renamed and not overwritten, so that it can be put back after a failure.
    """

    def __init__(self, job: Job, destination: Destination) -> None:
        self._job, self._destination = job, destination
        self._sent: Dict[str, str] = {}
        """Where each file now is, by its name."""
        self._set_aside: Dict[str, str] = {}
        """Where each file of an earlier run has been renamed to."""

    def store(self, files: Mapping[str, Path]) -> None:
        job, destination = self._job, self._destination
        try:
            for name, path in files.items():
                url = self._sent[name] = (
                    destination.url_of(name) if destination.temporary_lfn else self._hidden(name)
                )
                _with_retries(job, url, functools.partial(transport.copy, job, path, url))
            if not destination.temporary_lfn:
                self._give_final_names()
        except Failure as failure:
            self._undo(CLEANUP_WHEN_STOPPED_S if failure.code == TERMINATED else CLEANUP_S)
            raise
        self._clean_up(
            [functools.partial(transport.remove, job, url) for url in self._set_aside.values()], CLEANUP_S
        )

    def _hidden(self, name: str) -> str:
        """Return a URL that no other run uses, and that no pattern such as *.root matches."""
        folder, _, file = self._destination.url_of(name).rpartition("/")
        return f"{folder}/.{file[:200]}.{os.urandom(8).hex()}.part"

    def _give_final_names(self) -> None:
        job = self._job
        for output in job.task["outputs"] if job.task["cmssw"] or job.written else ():
            if numbered(output, job.id) in self._sent and (output in job.written or output.endswith(".root")):
                self._set_continuations_aside(output)
        for name in self._sent:
            self._move_aside(name)
            _with_retries(job, self._destination.url_of(name), functools.partial(self._put_in_place, name))

    def _set_continuations_aside(self, output: str) -> None:
        """Rename the files such as out001.root that an earlier run wrote and this run did not."""
        for number in range(1, MAX_CONTINUATIONS + 1):
            name = numbered(continuation(output, number), self._job.id)
            if name not in self._sent and not self._move_aside(name):
                return

    def _move_aside(self, name: str) -> bool:
        url, aside = self._destination.url_of(name), self._hidden(name)

        def move() -> None:
            with uninterrupted():
                if transport.rename_if_there(self._job, url, aside):
                    self._set_aside[name] = aside

        _with_retries(self._job, url, move)
        return name in self._set_aside

    def _put_in_place(self, name: str) -> None:
        with uninterrupted():
            transport.rename(self._job, self._sent[name], self._destination.url_of(name))
            self._sent[name] = self._destination.url_of(name)

    def _undo(self, seconds: float) -> None:
        """Put the site back as it was. The final names are restored first, because time may run out."""
        job, final = self._job, self._destination.url_of
        placed = [url for name, url in self._sent.items() if url == final(name)]
        steps = [functools.partial(transport.remove, job, url) for url in placed]
        steps += [
            functools.partial(transport.rename, job, url, final(n)) for n, url in self._set_aside.items()
        ]
        steps += [
            functools.partial(transport.remove, job, url) for url in self._sent.values() if url not in placed
        ]
        self._clean_up(steps, seconds)

    def _clean_up(self, steps: Sequence[Callable[[], None]], seconds: float) -> None:
        give_up = time.monotonic() + min(self._job.task["stageout"]["timeout_s"], seconds)
        for step in steps:
            try:
                with _deadline(max(round(give_up - time.monotonic(), 1), 0.1), self._destination.site):
                    step()
            except Failure as failure:
                self._job.log.note(f"A file may be left at {self._destination.site}: {failure}")
                if failure.code == TERMINATED or time.monotonic() > give_up:
                    return


def _with_retries(job: Job, url: str, act: Callable[[], None]) -> None:
    """Try again after a transient error, because a pause costs far less than running the job again."""
    target = job.task["stageout"]
    for retries_left in range(target["retries"], -1, -1):
        try:
            with _deadline(target["timeout_s"], url):
                act()
            return
        except Passing as error:
            if not retries_left:
                raise
            job.log.note(f"Trying again in {target['retry_pause_s']:g} s: {str(error).splitlines()[0]}")
            time.sleep(target["retry_pause_s"])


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
