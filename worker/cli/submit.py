"""`taskworker submit`, and `taskworker plan`, which is its dry run."""

import os
import re
import sys
import tarfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click
import msgspec
from redis import RedisError

from worker.cli.common import (
    FOLDER,
    CrabStyleCommand,
    file_argument,
    ignored_flags,
    json_option,
    note,
    print_json,
    say,
    table,
)
from worker.cli.many import Acting, Outcome, confirm, for_each, wait_option, yes_option
from worker.cli.task_text import AdviceContext
from worker.client.client import Client
from worker.client.submit import Checked, Overrides, check, read_with_paths
from worker.contracts.actions import Context
from worker.errors import Fail, Mistakes, Refuse
from worker.model.jobs import JobSpec
from worker.planning import dry_run, scratch_artifacts
from worker.settings import Settings
from worker.settings.loading import load_settings
from worker.stack.path_warnings import warnings_about_paths
from worker.store.bundle import DESCRIPTION
from worker.store.connection import trouble

DEFAULT_FILE = "crabConfig.py"
JOBS_PRINTED = 20

overrides_argument = click.argument("words", nargs=-1, metavar="[Section.key=VALUE]...")


def files_and_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    files, overrides = [], {}
    for word in words:
        if re.match(r"\w+(\.\w+)?=", word) and not os.path.exists(word):
            key, _, value = word.partition("=")
            overrides[key] = value
        else:
            files.append(word)
    return files, overrides


def only_overrides(words: Sequence[str]) -> dict[str, str]:
    files, overrides = files_and_overrides(words)
    if files:
        raise click.UsageError(f"This command takes one file, and {files[0]} is not Section.key=VALUE.")
    return overrides


@click.command(cls=CrabStyleCommand)
@click.argument("words", nargs=-1, metavar="[FILE]... [Section.key=VALUE]...")
@click.option("--config", "-c", "configs", multiple=True, hidden=True)
@click.option("--dryrun", is_flag=True, help="Submit nothing; show the jobs, as plan does.")
@click.option("--voRole", "role", hidden=True)
@click.option("--voGroup", "group", hidden=True)
@click.option("--skip-estimates", is_flag=True, hidden=True, expose_value=False)
@ignored_flags("--instance", "--proxy")
@wait_option
@yes_option
@json_option
def submit(
    words: tuple[str, ...],
    configs: tuple[object, ...],
    dryrun: bool,
    role: str | None,
    group: str | None,
    wait: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Enqueue tasks, and print their names. By default the file is crabConfig.py."""
    files, overrides = files_and_overrides(words)
    overrides |= {key: value for key, value in (("User.voRole", role), ("User.voGroup", group)) if value}
    tasks = [*configs, *files] or [DEFAULT_FILE]
    many = len(tasks) > 1
    if dryrun:
        plans = {str(number): task for number, task in enumerate(tasks, 1)}
        return for_each(
            list(plans),
            lambda n: _planned(plans[n], overrides, None, as_json=as_json),
            many=many,
            as_json=as_json,
        )
    with Client() as client, ExitStack() as scratch:
        checked = _check_all(tasks, overrides, client.settings_for_jobs(), scratch)
        if many:
            # Only a terminal is asked. A script has named each file, and no existing task is changed.
            rows = "".join(
                f"\n  {task}: {one.request.name}" for task, one in zip(tasks, checked, strict=True)
            )
            confirm(
                f"This will submit {len(tasks)} tasks:{rows}",
                yes=yes or not (sys.stdin and sys.stdin.isatty()),
            )
        at, names = Acting(client, [], AdviceContext()), {}
        # The same file may be named twice.
        labels = [f"{task} ({n})" if tasks.count(task) > 1 else str(task) for n, task in enumerate(tasks, 1)]

        def act(label: str) -> Outcome:
            try:
                names[label] = client.enqueue(checked[labels.index(label)])
            except RedisError as error:
                if not many:
                    raise
                raise Fail(trouble(error)) from None
            if many:
                note(f"{label} was submitted as {names[label]}.")
            if not as_json:
                say(names[label])
            return Outcome()

        def then(label: str) -> Outcome:
            scratch.close()
            client.hand_over(names[label])
            return at.outcome(names[label], wait=wait, as_json=as_json, tell=note)

        return for_each(labels, act, then, many=many, as_json=as_json)


def _check_all(
    tasks: Sequence[object], overrides: dict[str, str], settings: Settings, scratch: ExitStack
) -> list[Checked]:
    """If any task has a mistake, submit none, so that the same command can be typed again."""
    checked, mistakes = [], Mistakes()
    for task in tasks:
        artifacts, folder = scratch.enter_context(scratch_artifacts())
        try:
            checked.append(check(task, settings, artifacts, folder, overrides=overrides))
        except Refuse as refusal:
            if len(tasks) == 1:
                raise
            mistakes.add(f"{task}: {refusal}")
    if mistakes:
        note("Nothing was submitted.")
    mistakes.refuse()
    return checked


@click.command(cls=CrabStyleCommand)
@file_argument
@overrides_argument
@click.option("--out", type=FOLDER, help="Write the files that would be sent to this folder.")
@json_option
def plan(file: Path, words: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Show a task's jobs without submitting it. Needs neither Redis nor a pool."""
    outcome = _planned(file, only_overrides(words), out, as_json=as_json)
    if as_json:
        print_json(outcome.json)


def _planned(task: object, overrides: Overrides, out: Path | None, *, as_json: bool) -> Outcome:
    settings = load_settings()
    with scratch_artifacts() as (artifacts, _):
        request, paths = read_with_paths(task, settings, artifacts, planning=True, overrides=overrides)
        context = dry_run(request, settings, artifacts)
        made, _ = context.round_jobs()
        if out:
            _write_files(context, out)
    warnings = [*context.record.warnings, *warnings_about_paths(paths, settings)]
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
