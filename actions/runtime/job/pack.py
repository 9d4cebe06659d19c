"""Runs the jobs of a pack in turn, each in a clean folder. actions.runtime.packs describes its files."""

import os
import stat
import time

from .failure import TERMINATED, note_stop_signals, was_stopped_from_outside
from .folders import JobFolders
from .job import Job, SetUp, read_body, with_defaults
from .light import IO, Any, Dict, Iterable, Mapping, Optional
from .main import (
    Call,
    attempt,
    new_job,
    new_report,
    note_end,
    recording_failure,
    repeating,
    save_result,
    site_name,
    steps_for,
)
from .paths import Path
from .result import LogSaver, content_of, heading, report_text
from .watch import INTERVAL_S, Processes, Watch


def run_pack(call: Call, own: JobFolders) -> int:
    """Return 0 only if every job has succeeded."""
    note_stop_signals()
    task, pack = (read_body(own.start / name) for name in ("task.json", call.jobs_file))
    succeeded = 0
    with own.report.open("wb") as reports, own.result.open("wb") as results:
        slot = _Slot(own, task, pack["limits"], results)
        for stored in pack["jobs"]:
            if was_stopped_from_outside() or results.tell() > pack["limits"]["results_mb"] << 20:
                break
            job_id = stored["id"]
            results.write(heading(job_id))
            start = results.tell()
            report = slot.run(call._replace(job_id=job_id, crab_retry=pack["earlier"].get(job_id, 0)), stored)
            head = f"{job_id} {report['exit_code']} {start} {results.tell() - start} "
            reports.write(head.encode() + report_text(report) + b"\n")
            reports.flush()
            succeeded += not report["exit_code"]
            if not slot.is_clean:
                break
        reports.write(b"{}\n")
    return int(succeeded < len(pack["jobs"]))


class _Slot:
    def __init__(
        self, own: JobFolders, task: Dict[str, Any], limits: Mapping[str, Any], results: IO[bytes]
    ) -> None:
        self._task, self._limits, self._results = task, limits, results
        # Every job has the same paths, since a release knows where it was set up.
        self._folders = own._replace(
            folder=own.start / "job", scratch=own.scratch / "job", result=own.scratch / "result.zip"
        )
        self._sandbox, self._template = own.start / "sandbox.tar.gz", own.scratch / "template"
        self._environment: Optional[Dict[str, str]] = None
        self._processes, self._site = Processes(), site_name()
        self.is_clean = True
        """Whether nothing is left of the jobs so far."""
        if self._sandbox.exists():
            os.chmod(self._sandbox, 0o444)  # each job gets a symlink to it
        # Such as TMPDIR. A job that has a slot of its own finds its folder there.
        here = {own.start, os.environ.get("_CONDOR_SCRATCH_DIR")}
        os.environ.update({name: self._folders.folder for name, value in os.environ.items() if value in here})

    def run(self, call: Call, stored: Mapping[str, Any]) -> Dict[str, Any]:
        """Run a job, add its result to the pack's, and return its report."""
        folders, report, start = self._folders, new_report(call, self._site), self._results.tell()
        folders.folder.mkdir()
        folders.scratch.mkdir()
        if self._task["input_transfer"]:
            inputs = f"inputs.{call.job_id}.zip"
            (folders.start / inputs).rename(folders.folder / inputs)
        spec = with_defaults(stored, self._task)
        job = new_job(call, folders, dict(self._task), spec, self._sandbox, report)
        job = job._replace(once=self._once)
        watch = Watch(self._processes, self._limits)
        saver = LogSaver(job.log, folders.result, then=lambda: self._put_result(start))
        with repeating(INTERVAL_S, watch.check, saver.save_if_due):
            attempt(job, steps_for(job.task, spec))
        self.is_clean = self._processes.end()
        if report["exit_code"] == TERMINATED or (report["exit_code"] and watch.breach):
            report.update(watch.breach, memory_mb=round(watch.peak_mb, 1))
        note_end(job)
        with recording_failure(report):
            save_result(job, folders)
        try:
            _remove(folders.folder)
            _remove(folders.scratch)
        except (OSError, RecursionError):
            self.is_clean = False
        self._put_result(start)
        return {**report, "ended": time.time()}

    def _put_result(self, start: int) -> None:
        """Make the job's result the end of the pack's, where `getlog` can read it."""
        self._results.seek(start)
        self._results.writelines(content_of(self._folders.result))
        self._results.truncate()
        self._folders.result.unlink()

    def _once(self, job: Job, set_up: SetUp) -> Dict[str, str]:
        """Set the first job's folder up, and give each later job a copy of what that has made."""
        if self._environment is not None:
            job.log.note("Copying the folder that was set up for an earlier job of this slot")
            _copy_all(self._template.iterdir(), job.folder, {})
            return self._environment
        inputs = job.folder.iterdir()
        environment = set_up(job)
        _remove(self._template)
        self._template.mkdir()
        _copy_all([path for path in job.folder.iterdir() if path not in inputs], self._template, {})
        self._environment = environment
        return environment


def _copy_all(sources: Iterable[Path], folder: Path, copies: Dict[int, Path]) -> None:
    """`copies` gets the copy of each inode, so that hard links stay such."""
    for source in sources:
        _copy(source, folder / source.name, copies)


def _copy(source: Path, target: Path, copies: Dict[int, Path]) -> None:
    """Keep links, modes and times. shutil would take as long as a short job, with its import."""
    found = os.lstat(source)
    if (
        stat.S_ISREG(found.st_mode)
        and found.st_nlink > 1
        and copies.setdefault(found.st_ino, target) != target
    ):
        os.link(copies[found.st_ino], target)
        return
    if stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(source), target)
        return
    if stat.S_ISDIR(found.st_mode):
        os.mkdir(target)
        _copy_all(source.iterdir(), target, copies)
    elif stat.S_ISREG(found.st_mode):
        with open(target, "wb") as copy:
            copy.writelines(content_of(source))
    else:
        os.mknod(target, found.st_mode)
    os.chmod(target, found.st_mode)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


def _remove(path: str) -> None:
    """Remove a file or a folder, also one that a job has made read-only."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            _remove(f"{path}/{name}")
        os.rmdir(path)
    except FileNotFoundError:
        pass
