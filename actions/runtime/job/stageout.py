"""Stores a job's outputs at the destination, or in temporary storage from where Rucio takes them.

Either all of them are stored or none. They replace those of any earlier run.
"""

import contextlib
import functools
import os
import signal
import tarfile
import time
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple, Optional, Sequence

from . import mounted, transport
from .failure import STAGE_OUT, STAGE_OUT_TIMEOUT, TERMINATED, Failure, TransientError, uninterrupted
from .job import Job
from .outputs import checksums, continuation, numbered
from .paths import Path
from .report import REPORT_NAME
from .result import check_size

CLEANUP_S = 60
"""The time allowed for removing files at the site, and for putting an earlier run's files back."""
CLEANUP_WHEN_STOPPED_S = 3
MAX_CONTINUATIONS = 999


class Destination(NamedTuple):
    site: str
    url: str
    lfn: str
    """The LFN of the job's final folder."""
    temporary_lfn: str = ""
    ending: str = ""
    """The suffix of temporary names. It is unique to this run, even if HTCondor starts one attempt twice."""
    workspace: str = ""
    """For a mounted folder: where this run's hidden files are."""
    recovery: int = 0

    def url_of(self, name: str) -> str:
        return f"{self.url}/{mounted.final_name(name, self.recovery)}{self.ending}"

    def location(self, name: str) -> Dict[str, str]:
        final = {"lfn": f"{self.lfn}/{mounted.final_name(name, self.recovery)}", "site": self.site}
        if not self.temporary_lfn:
            return final
        return {
            **final,
            "temporary_lfn": f"{self.temporary_lfn}/{name}{self.ending}",
            "pfn": self.url_of(name),
        }

    def __str__(self) -> str:
        if self.temporary_lfn:
            return f"Left at {self.site} for Rucio, which takes them to {self.lfn}/"
        return f"Stored in {self.lfn}/" if self.workspace else f"Stored at {self.site} in {self.lfn}/"


def destination_of(job: Job) -> Destination:
    target = job.task["stageout"]
    if target["folder"]:
        path, recovery = target["folder"]["path"], target["folder"]["recovery"]
        return Destination(
            target["site"], path, path, workspace=str(mounted.workspace(job)), recovery=recovery
        )
    temporary = target["temporary"]
    folder = f"{int(job.id.rpartition('-')[2]) // 1000:04d}"
    if not temporary:
        return Destination(target["site"], f"{target['url']}/{folder}", f"{target['lfn']}/{folder}")
    if job.id in temporary["again"]:
        folder += f"/round{job.round}"
    place = temporary["places"].get(job.report["site"]) or temporary["places"].get("*")
    if not place:
        raise Failure(
            STAGE_OUT, f"No temporary storage is known for jobs at {job.report['site']}. Blacklist that site."
        )
    site, url = place
    final, waiting = f"{target['lfn']}/{folder}", f"{temporary['lfn']}/{folder}"
    return Destination(site, f"{url}/{folder}", final, waiting, f".{os.urandom(8).hex()}")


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
        names = (mounted.final_name(name, destination.recovery) for name in files)
        job.report["message"] = f"{destination}: {', '.join(names)}"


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
                with_retries(job, url, functools.partial(transport.copy, job, path, url))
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
        return f"{self._destination.workspace or folder}/.{file[:200]}.{os.urandom(8).hex()}.part"

    def _give_final_names(self) -> None:
        job = self._job
        for output in job.task["outputs"] if job.task["cmssw"] or job.written else ():
            if numbered(output, job.id) in self._sent and (output in job.written or output.endswith(".root")):
                self._set_continuations_aside(output)
        for name in self._sent:
            self._move_aside(name)
            with_retries(job, self._destination.url_of(name), functools.partial(self._put_in_place, name))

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

        with_retries(self._job, url, move)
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


def with_retries(job: Job, url: str, act: Callable[[], None]) -> None:
    """Try again after a transient error, because a pause costs far less than running the job again."""
    target = job.task["stageout"]
    for retries_left in range(target["retries"], -1, -1):
        try:
            with _deadline(target["timeout_s"], url):
                act()
            return
        except TransientError as error:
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
            tar.add(path, f"-{job.id}".join(os.path.splitext(path.name)))
    return archive


def describe_stored(
    job: Job,
    name: str,
    path: Path,
    *,
    lfn: str,
    site: str,
    temporary_lfn: Optional[str] = None,
    pfn: Optional[str] = None,
) -> Dict[str, Any]:
    """Return the fields of an OutputFile. `name` has the job's id in it; `site` is where the file now is."""
    declared = {
        numbered(output, job.id): output for output in [*job.task["outputs"], *job.continuations]
    }.get(name)
    return {
        **job.written.get(declared or "", {}),
        "kind": job.kind_of(declared) if declared else "log",
        "lfn": lfn,
        **checksums(path),
        "site": site,
        **({"temporary_lfn": temporary_lfn, "pfn": pfn} if temporary_lfn else {}),
    }
