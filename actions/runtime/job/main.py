"""Runs one job, and turns whatever happens into its report and its result."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import tempfile
import time
import traceback
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from .cmssw import run_cmssw
from .failure import INTERNAL, TERMINATED, Failure
from .job import FORMAT, Job, read_body, read_spec
from .log import Log
from .outputs import declared_outputs, hand_back
from .script import run_plain
from .shell import run_command
from .stageout import stage_out

LOG = "logs/job_out.txt"
MAX_MESSAGE = 2000
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(job_id: str, retry: int, round_: int, jobs_file: Path, report_path: Path, result_path: Path) -> int:
    report: dict[str, Any] = {"format": FORMAT, "retry": retry, "exit_code": 0, "started": time.time()}
    scratch = Path(tempfile.mkdtemp(prefix="work.", dir=Path.cwd()))
    with _recording_failure(report):
        task = read_body(Path("task.json"))
        job = Job(
            task=task,
            spec=read_spec(jobs_file, job_id, task),
            retry=retry,
            round=round_,
            sandbox=Path("sandbox.tar.gz").absolute(),
            scratch=scratch,
            log=Log(scratch / "job_out.txt", task["max_log_kb"] * 1024),
            report=report,
        )
        _attempt(job)
        try:
            _write_result(result_path, job.returned)
        except OSError as error:
            _write_result(result_path, {LOG: job.log.path})
            raise Failure(INTERNAL, f"The job's files cannot be packed: {error}.") from None
    # First make room: a full disk is one of the things to report.
    shutil.rmtree(scratch, ignore_errors=True)
    with _replacing(report_path) as file:
        file.write(json.dumps({**report, "ended": time.time(), "site": _site()}).encode())
    code: int = report["exit_code"]
    return (code & 0xFF) or int(code != 0)


def _attempt(job: Job) -> None:
    job.folder.mkdir()
    job.log.note(f"Job {job.id} of {job.task['name']}, round {job.round}, retry {job.retry}, at {_site()}")
    with _recording_failure(job.report), _stoppable():
        _run(job)
    verdict = job.report.get("message", "").partition("\nIts last lines:")[0]
    job.log.note(f"Exit code {job.report['exit_code']}. {verdict}".strip())
    job.log.close()
    job.returned[LOG] = job.log.path


def _run(job: Job) -> None:
    if job.spec["command"]:
        run_command(job)
        return
    if job.task["cmssw"]:
        run_cmssw(job)
    else:
        run_plain(job)
    declared = declared_outputs(job)
    if not job.spec["keep_outputs"]:
        return
    wanted = declared if job.task["transfer_outputs"] else {}
    if job.task["stageout"]:
        stage_out(job, wanted)
    else:
        hand_back(job, wanted)


@contextlib.contextmanager
def _recording_failure(report: dict[str, Any]) -> Iterator[None]:
    """The first failure is the job's."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Failure):
            traceback.print_exc()
            error = Failure(INTERNAL, f"The job wrapper failed: {type(error).__name__}: {error}")
        if not report["exit_code"]:
            report.update(exit_code=error.code, message=_printable(str(error))[:MAX_MESSAGE])


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """A signal ends the work, and after the work nothing interrupts the report."""

    def deaf() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def stop(number: int, _frame: object) -> None:
        deaf()
        raise Failure(TERMINATED, f"The job was stopped from outside, by {signal.Signals(number).name}.")

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        yield
    finally:
        deaf()


def _printable(text: str) -> str:
    """Messages end up on terminals, so colours and other control codes go."""
    plain = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
    return plain.encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a regular file all at once, whatever the user's program has put in its place."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        try:
            yield file
            file.flush()
        except BaseException:
            os.unlink(file.name)
            raise
    os.chmod(file.name, 0o644)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    os.replace(file.name, path)


def _write_result(path: Path, files: Mapping[str, Path]) -> None:
    with _replacing(path) as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as result:
        for name, source in sorted(files.items()):
            result.write(source, _printable(name), zipfile.ZIP_DEFLATED, compresslevel=1)


def _site() -> str | None:
    try:
        ad = Path(os.environ["_CONDOR_MACHINE_AD"]).read_text(encoding="utf-8", errors="replace")
    except (KeyError, OSError):
        return None
    found = re.search(r'^GLIDEIN_CMSSite\s*=\s*"(.*)"\s*$', ad, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else None
