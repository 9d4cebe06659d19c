"""`taskworker getoutput` and `getlog`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import click

from worker.cli.common import FOLDER, job_ids, json_option, note, print_json, reading, say
from worker.cli.views import TaskView, view_of
from worker.errors import Fail, Refuse
from worker.model.history import JobHistory
from worker.model.jobs import Attempt, JobState
from worker.services import Services
from worker.store.bundle import BUNDLE, DESCRIPTION
from worker.store.results import LOGS, MAIN_LOG, OUTPUTS, Chunks, DamagedResult, result_files

JOBS_PRINTED = 10
MB_PRINTED = 10

jobids_option = click.option("--jobids", help="Such as 2,7.")


def _chosen(view: TaskView, ids: Sequence[str]) -> list[JobHistory]:
    if unknown := [job_id for job_id in ids if job_id not in view.jobs]:
        raise Refuse(f"The task has no job {', '.join(unknown)}.")
    return [view.jobs[job_id] for job_id in ids or view.jobs]


@contextmanager
def _files_of(
    services: Services, view: TaskView, attempt: Attempt | None, folder: str
) -> Iterator[Iterator[tuple[str, Chunks]]]:
    """Damage to the attempt's result ends the block, with a warning."""
    try:
        yield result_files(
            services.artifacts.of(view.record.name), attempt.result if attempt else None, folder
        )
    except DamagedResult as error:
        assert attempt
        note(f"Warning: what {attempt.condor_id} sent back is damaged: {error}")


def _write(path: Path, chunks: Chunks) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("wb") as file:
            file.writelines(chunks)
    except DamagedResult:
        path.unlink()
        raise
    return path


def save_outputs(services: Services, view: TaskView, out: Path, ids: Sequence[str] = ()) -> list[Path]:
    saved = []
    for job in _chosen(view, ids):
        if job.state.final:
            with _files_of(services, view, job.last_attempt, OUTPUTS) as files:
                for name, chunks in files:
                    saved.append(_write(out / name, chunks))
    return saved


def save_logs(services: Services, view: TaskView, out: Path, ids: Sequence[str] = ()) -> list[Path]:
    record, artifacts = view.record, services.artifacts.of(view.record.name)
    out.mkdir(parents=True, exist_ok=True)
    (out / "task.log").write_text(services.store.log(record.name), encoding="utf-8")
    saved = [out / "task.log"]
    for round_ in record.rounds:
        (out / f"round.{round_.number}").mkdir(exist_ok=True)
        for name, ref in {DESCRIPTION: round_.description, BUNDLE: round_.bundle, **round_.spool}.items():
            if ref:
                saved.append(out / f"round.{round_.number}" / name)
                artifacts.get_file(ref, saved[-1])
    for job in _chosen(view, ids):
        for number, attempt in enumerate(attempt for _, node in job.parts for attempt in node.attempts):
            stem = f"job_out.{job.id}.{number}"
            with _files_of(services, view, attempt, LOGS) as files:
                for name, chunks in files:
                    path = out / (f"{stem}.txt" if name == MAIN_LOG else f"{stem}/{name}")
                    saved.append(_write(path, chunks))
    return saved


@click.command()
@click.argument("name")
@click.option("--out", type=FOLDER, default=".", show_default=True, help="Folder for the outputs.")
@jobids_option
@json_option
def getoutput(name: str, out: Path, jobids: str | None, as_json: bool) -> None:
    """Fetch the outputs of the jobs that have finished."""
    with reading() as services:
        view = view_of(services, name)
        jobs = _chosen(view, job_ids(jobids))
        saved = save_outputs(services, view, out, job_ids(jobids))
        destination = services.store.request(name).output.destination
    finished = sum(job.state is JobState.FINISHED for job in jobs)
    if not saved and not finished:
        raise Fail(f"There is no output, since no job has finished. The task is {view.record.status}.")
    if as_json:
        print_json({"name": name, "files": list(map(str, saved))})
        return
    say(f"Wrote {len(saved)} file(s) to {out}; {finished} of {len(jobs)} job(s) have finished.")
    if destination and not saved:
        say(f"The outputs went to {destination}; `taskworker status --long` shows where.")


@click.command()
@click.argument("name")
@click.option("--out", type=FOLDER, help="Write all logs, and DAGMan's files, to this folder.")
@jobids_option
def getlog(name: str, out: Path | None, jobids: str | None) -> None:
    """Print the task's log and its jobs' logs."""
    with reading() as services:
        view = view_of(services, name)
        if out:
            save_logs(services, view, out, job_ids(jobids))
            say(f"Wrote the logs to {out}.")
            return
        jobs = sorted(_chosen(view, job_ids(jobids)), key=lambda job: job.state is not JobState.FAILED)
        if not jobids:
            say(services.store.log(name))
        for job in jobs if jobids else jobs[:JOBS_PRINTED]:
            say(f"--- Job {job.id}: {job.state}" + (f", {job.cause}" if job.state is JobState.FAILED else ""))
            with _files_of(services, view, job.last_attempt, LOGS) as files:
                for member, chunks in files:
                    if member == MAIN_LOG:
                        say(b"".join(islice(chunks, MB_PRINTED)).decode(errors="replace"))
        if not jobids and len(jobs) > JOBS_PRINTED:
            note(f"These are {JOBS_PRINTED} of {len(jobs)} jobs. Use --jobids or --out for the others.")
