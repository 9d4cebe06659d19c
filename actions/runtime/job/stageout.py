"""Stores a job's outputs at a site: all of them and whole, in place of those of any earlier run."""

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
from .shelf import Shelf, shelf_of
from .signals import uninterrupted
from .stored_files import described
from .transfer_errors import Passing

TIDYING_S = 60
TIDYING_WHEN_STOPPED_S = 3
MAX_CONTINUATIONS = 999


def stage_out(job: Job, outputs: Mapping[str, Path]) -> None:
    files = dict(outputs)
    if job.task["stageout"]["save_logs"]:
        files[f"log/cmsRun_{job.id}.log.tar.gz"] = _packed_logs(job)
    shelf = shelf_of(job)
    stored = [described(job, name, path, **shelf.whereabouts(name)) for name, path in files.items()]
    check_size({**job.report, "outputs": stored})
    _Upload(job, shelf).store(files)
    if files:
        job.report["outputs"] = stored
        job.report["message"] = f"{shelf}: {', '.join(files)}"


class _Upload:
    """No final name is touched until every file has arrived under a hidden one, and has been checked.

    An earlier run's file is set aside, and not overwritten, so that a failure can put it back.
    """

    def __init__(self, job: Job, shelf: Shelf) -> None:
        self._job, self._shelf = job, shelf
        self._sent: Dict[str, str] = {}
        """Where each file now is, by its name."""
        self._set_aside: Dict[str, str] = {}
        """Likewise for the files of an earlier run."""

    def store(self, files: Mapping[str, Path]) -> None:
        job, shelf = self._job, self._shelf
        try:
            for name, path in files.items():
                url = self._sent[name] = shelf.url_of(name) if shelf.temporary_lfn else self._hidden(name)
                _patiently(job, url, functools.partial(transport.copy, job, path, url))
            if not shelf.temporary_lfn:
                self._give_final_names()
        except Failure as failure:
            self._undo(TIDYING_WHEN_STOPPED_S if failure.code == TERMINATED else TIDYING_S)
            raise
        self._tidy(
            [functools.partial(transport.remove, job, url) for url in self._set_aside.values()], TIDYING_S
        )

    def _hidden(self, name: str) -> str:
        """No pattern for outputs matches it, and it is this run's alone."""
        folder, _, file = self._shelf.url_of(name).rpartition("/")
        return f"{folder}/.{file[:200]}.{os.urandom(8).hex()}.part"

    def _give_final_names(self) -> None:
        job = self._job
        for output in job.task["outputs"] if job.task["cmssw"] or job.written else ():
            if numbered(output, job.id) in self._sent and (output in job.written or output.endswith(".root")):
                self._set_continuations_aside(output)
        for name in self._sent:
            self._move_aside(name)
            _patiently(job, self._shelf.url_of(name), functools.partial(self._put_in_place, name))

    def _set_continuations_aside(self, output: str) -> None:
        """An earlier run may have had more of them than this one."""
        for number in range(1, MAX_CONTINUATIONS + 1):
            name = numbered(continuation(output, number), self._job.id)
            if name not in self._sent and not self._move_aside(name):
                return

    def _move_aside(self, name: str) -> bool:
        url, aside = self._shelf.url_of(name), self._hidden(name)

        def move() -> None:
            with uninterrupted():
                if transport.rename_if_there(self._job, url, aside):
                    self._set_aside[name] = aside

        _patiently(self._job, url, move)
        return name in self._set_aside

    def _put_in_place(self, name: str) -> None:
        with uninterrupted():
            transport.rename(self._job, self._sent[name], self._shelf.url_of(name))
            self._sent[name] = self._shelf.url_of(name)

    def _undo(self, seconds: float) -> None:
        """The final names come first, since time may run out."""
        job, final = self._job, self._shelf.url_of
        placed = [url for name, url in self._sent.items() if url == final(name)]
        steps = [functools.partial(transport.remove, job, url) for url in placed]
        steps += [
            functools.partial(transport.rename, job, url, final(n)) for n, url in self._set_aside.items()
        ]
        steps += [
            functools.partial(transport.remove, job, url) for url in self._sent.values() if url not in placed
        ]
        self._tidy(steps, seconds)

    def _tidy(self, steps: Sequence[Callable[[], None]], seconds: float) -> None:
        give_up = time.monotonic() + min(self._job.task["stageout"]["timeout_s"], seconds)
        for step in steps:
            try:
                with _deadline(max(round(give_up - time.monotonic(), 1), 0.1), self._shelf.site):
                    step()
            except Failure as failure:
                self._job.log.note(f"A file may be left at {self._shelf.site}: {failure}")
                if failure.code == TERMINATED or time.monotonic() > give_up:
                    return


def _patiently(job: Job, url: str, act: Callable[[], None]) -> None:
    """A pause costs far less than running the job again."""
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
