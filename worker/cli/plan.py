"""`taskworker plan`."""

import tarfile
from pathlib import Path

import click
import msgspec

from worker.cli.common import FOLDER, file_argument, json_option, note, print_json, say, table
from worker.cli.many import Outcome
from worker.cli.spelling import Lenient
from worker.cli.submit import only_overrides, overrides_argument
from worker.client.submitting import Overrides, read_with_paths
from worker.contracts.actions import Context
from worker.model.jobs import JobSpec
from worker.planning import dry_run, scratch_artifacts
from worker.settings.loading import load_settings
from worker.stack.unseen import unseen_warnings
from worker.store.bundle import DESCRIPTION

JOBS_PRINTED = 20


@click.command(cls=Lenient)
@file_argument
@overrides_argument
@click.option("--out", type=FOLDER, help="Write the files that would be sent to this folder.")
@json_option
def plan(file: Path, words: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Show a task's jobs without submitting it. Needs neither Redis nor a pool."""
    outcome = planned(file, only_overrides(words), out, as_json=as_json)
    if as_json:
        print_json(outcome.json)


def planned(task: object, overrides: Overrides, out: Path | None, *, as_json: bool) -> Outcome:
    settings = load_settings()
    with scratch_artifacts() as (artifacts, _):
        request, paths = read_with_paths(task, settings, artifacts, planning=True, overrides=overrides)
        context = dry_run(request, settings, artifacts)
        made, _ = context.round_jobs()
        if out:
            _write_files(context, out)
    warnings = [*context.record.warnings, *unseen_warnings(paths, settings)]
    if as_json:
        jobs = [msgspec.structs.asdict(job) for job in made.jobs]
        head = {"name": context.record.name, "stage": made.stage, "summary": made.summary}
        return Outcome(request.name, head | {"warnings": warnings, "jobs": jobs})
    for warning in warnings:
        note(f"Warning: {warning}")
    kind = "" if made.stage == "jobs" else f"{made.stage} "
    say(f"{context.record.name}: {len(made.jobs)} {kind}job(s)\n")
    say(
        table(
            [
                [f"  {key}", f"{value:g}" if isinstance(value, float) else str(value)]
                for key, value in made.summary.items()
            ]
        )
    )
    say("\n" + table([["  Job", "Work"], *([f"  {job.id}", _work(job)] for job in made.jobs[:JOBS_PRINTED])]))
    if len(made.jobs) > JOBS_PRINTED:
        say(f"  ... and {len(made.jobs) - JOBS_PRINTED} more; --json shows all.")
    if out:
        say(f"\nThe files are in {out}.")
    return Outcome(request.name)


def _work(job: JobSpec) -> str:
    if job.command:
        return f"{job.command.executable} {job.command.arguments}"
    if job.first_event is not None:
        return f"events {job.first_event}-{job.last_event}"
    lumis = sum(last - first + 1 for ranges in job.lumis.values() for first, last in ranges)
    return (
        f"{len(job.files)} file(s)"
        + (f", {lumis} lumi(s)" if lumis else "")
        + "".join(f", from {name}" for name in job.files[:1])
    )


def _write_files(context: Context, out: Path) -> None:
    round_, artifacts = context.round, context.artifacts
    assert round_.bundle and round_.description
    out.mkdir(parents=True, exist_ok=True)
    artifacts.get_file(round_.description, out / DESCRIPTION)
    if context.request.sandbox:
        artifacts.get_file(context.request.sandbox, out / "sandbox.tar.gz")
    with artifacts.open(round_.bundle) as packed, tarfile.open(fileobj=packed) as bundle:
        for member in bundle:
            content = bundle.extractfile(member)
            assert content
            (out / member.name).parent.mkdir(parents=True, exist_ok=True)
            (out / member.name).write_bytes(content.read())
            (out / member.name).chmod(member.mode)
