"""`taskworker submit`, and `taskworker plan`, which is its dry run."""

import math
import os
import re
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import click
import msgspec
from redis import RedisError

from worker.cli.common import (
    FOLDER,
    CrabStyleCommand,
    ignored_flags,
    json_option,
    note,
    reading,
    say,
    split_at_commas,
    table,
)
from worker.cli.many import Acting, Outcome, confirm, for_each, wait_option, yes_option
from worker.cli.task_text import AdviceContext
from worker.client.campaign import by_message
from worker.client.client import Client
from worker.client.names import request_name
from worker.client.submission import CheckedFile, Submission
from worker.client.submit import Checked, Overrides, read_each
from worker.contracts.actions import Context
from worker.contracts.storage import Artifacts
from worker.engine.admission import admitted
from worker.errors import Fail
from worker.model.dataset import some_of
from worker.model.jobs import JobSpec, Plan
from worker.model.request import TaskRequest
from worker.planning import dry_run, scratch_artifacts
from worker.settings.loading import load_settings
from worker.sites.profiles import place
from worker.stack.path_warnings import warnings_about_paths
from worker.stack.task_paths import TaskPaths
from worker.store.bundle import DESCRIPTION
from worker.store.connection import trouble

DEFAULT_FILE = "crabConfig.py"
JOBS_PRINTED = 20

files_argument = click.argument("words", nargs=-1, metavar="FILE... [Section.key=VALUE]...")
again_option = click.option(
    "--again",
    multiple=True,
    metavar="SAMPLES",
    callback=split_at_commas,
    help="Give these samples of a campaign, as A,B, a new task in place of the one that has ended.",
)


def files_and_overrides(words: Sequence[str], *, required: bool = False) -> tuple[list[str], dict[str, str]]:
    files, overrides = [], {}
    for word in words:
        if re.match(r"\w+(\.\w+)?=", word) and not os.path.exists(word):
            key, _, value = word.partition("=")
            overrides[key] = value
        else:
            files.append(word)
    if required and not files:
        raise click.UsageError("Missing argument 'FILE'.")
    return files, overrides


@click.command(cls=CrabStyleCommand)
@click.argument("words", nargs=-1, metavar="[FILE]... [Section.key=VALUE]...")
@click.option("--config", "-c", "configs", multiple=True, hidden=True)
@click.option("--dryrun", is_flag=True, help="Submit nothing; show the jobs, as plan does.")
@click.option("--voRole", "role", hidden=True)
@click.option("--voGroup", "group", hidden=True)
@click.option("--skip-estimates", is_flag=True, hidden=True, expose_value=False)
@ignored_flags("--instance", "--proxy")
@again_option
@wait_option
@yes_option
@json_option
def submit(
    words: tuple[str, ...],
    configs: tuple[object, ...],
    dryrun: bool,
    role: str | None,
    group: str | None,
    again: list[str],
    wait: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Enqueue tasks or campaigns, and print their names. By default the file is crabConfig.py."""
    files, overrides = files_and_overrides(words)
    overrides |= {key: value for key, value in (("User.voRole", role), ("User.voGroup", group)) if value}
    tasks = [*configs, *files] or [DEFAULT_FILE]
    many = len(tasks) > 1
    if dryrun:
        return _plan_all(tasks, overrides, None, as_json=as_json)
    with Client() as client, ExitStack() as scratch:
        submission = Submission(
            tasks, client.settings_for_jobs(), scratch, client.samples_of, overrides=overrides, again=again
        )
        submission.compare(client.services)
        if many:
            # Only a terminal is asked. A script has named each file, and no existing task is changed.
            rows = "".join(f"\n  {file.source}: {file.name}" for file in submission.files)
            confirm(
                f"This will submit {len(tasks)} tasks:{rows}",
                yes=yes or not (sys.stdin and sys.stdin.isatty()),
            )
        at = Acting(client, [], AdviceContext())
        checked = dict(zip(_labels(tasks), submission.files, strict=True))

        def act(label: str) -> Outcome:
            try:
                client.enqueue(submission, file := checked[label])
            except RedisError as error:
                if not many:
                    raise
                raise Fail(trouble(error)) from None
            if file.campaign:
                note(submitted(file))
            elif many:
                note(f"{label} was submitted as {file.name}.")
            if not as_json:
                say(file.name)
            return Outcome()

        def then(label: str) -> Outcome:
            scratch.close()
            client.hand_over(*(file := checked[label]).added.values())
            outcome = at.outcome(file.name, wait=wait, as_json=as_json, tell=note)
            if file.campaign and isinstance(outcome.json, dict):
                outcome.json.update(submitted=[*file.added], passed_over=[*file.passed_over])
            return outcome

        return for_each(list(checked), act, then, many=many, as_json=as_json)


def _labels(tasks: Sequence[object]) -> list[str]:
    """The same file may be named twice."""
    return [f"{task} ({n})" if tasks.count(task) > 1 else str(task) for n, task in enumerate(tasks, 1)]


def submitted(file: CheckedFile) -> str:
    old = file.passed_over
    passed_over = f" Passed over {len(old)} that it had before: {some_of(old)}." * bool(old)
    return f"Submitted {len(file.added)} sample(s) of {file.name}.{passed_over}"


def stored_samples(name: str) -> dict[str, str]:
    """Like `Client.samples_of`, for a command that may have no Redis."""
    with suppress(Fail, RedisError), reading(quietly=True) as client:
        return client.samples_of(name)
    return {}


@click.command(cls=CrabStyleCommand)
@files_argument
@click.option("--out", type=FOLDER, help="Write the files that would be sent to this folder.")
@json_option
def plan(words: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Show the jobs of tasks or campaigns without submitting them. Needs neither Redis nor a pool."""
    _plan_all(*files_and_overrides(words, required=True), out, as_json=as_json)


@dataclass(frozen=True)
class _Planned:
    request: TaskRequest
    warnings: list[str]
    plan: Plan | None = None
    """None for a task that reads another's outputs."""
    slots: int | None = None
    """The number of HTCondor jobs."""
    per_slot: int = 1

    @property
    def jobs(self) -> list[JobSpec]:
        return self.plan.jobs if self.plan else []

    @property
    def size(self) -> str:
        if not self.plan:
            return "its jobs are made when its Data.inputTask is whole"
        shared = f" in {self.slots} slot(s), up to {self.per_slot} in each" * (self.per_slot > 1)
        return f"{len(self.jobs)} {'' if self.plan.stage == 'jobs' else f'{self.plan.stage} '}job(s){shared}"

    def json(self) -> dict[str, object]:
        made = self.plan
        head = {"name": self.request.name, "stage": made and made.stage, "summary": made and made.summary}
        return {
            **head,
            "slots": self.slots,
            "warnings": self.warnings,
            "jobs": [*map(msgspec.structs.asdict, self.jobs)],
        }


def _plan_all(tasks: Sequence[object], overrides: Overrides, out: Path | None, *, as_json: bool) -> None:
    settings, sources = load_settings(), dict(zip(_labels(tasks), tasks, strict=True))
    earlier: dict[str, dict[str, str]] = defaultdict(dict)

    def planned(artifacts: Artifacts, request: TaskRequest, paths: TaskPaths) -> _Planned:
        request, warnings = admitted(request, settings), warnings_about_paths(paths, settings)
        if request.data.input_task:
            return _Planned(request, [*request.warnings, *warnings])
        context = dry_run(request, settings, artifacts)
        if out:
            _write_files(context, out / request_name(request.name) if tasks[1:] or request.label else out)
        made, nodes = context.round_jobs()
        profiles = place(context, made, nodes).profiles
        slots = sum(math.ceil(len(profile.job_ids) / profile.per_slot) for profile in profiles)
        per_slot = max(profile.per_slot for profile in profiles)
        return _Planned(request, [*context.record.warnings, *warnings], made, slots, per_slot)

    def act(label: str) -> Outcome:
        with scratch_artifacts() as (artifacts, _):
            plans = read_each(
                sources[label],
                settings,
                artifacts,
                partial(planned, artifacts),
                planning=True,
                overrides=overrides,
                samples_of=cache(lambda name: earlier.get(name) or stored_samples(name)),
            )
        file = CheckedFile(label, {sample: Checked(one.request, []) for sample, one in plans.items()})
        earlier[file.request_name] |= {sample: one.request.name for sample, one in plans.items()}
        if as_json:
            each = {sample: one.json() for sample, one in plans.items()}
            return Outcome(file.name, {"name": file.name, "samples": each} if file.campaign else each[""])
        for line in by_message((sample, text) for sample, one in plans.items() for text in one.warnings):
            note(f"Warning: {line}")
        say("\n".join(_campaign_lines(file.name, plans) if file.campaign else _task_lines(plans[""])))
        if out:
            say(f"\nThe files are in {out}.")
        return Outcome(file.name)

    for_each(list(sources), act, many=len(sources) > 1, as_json=as_json)


def _campaign_lines(name: str, plans: dict[str, _Planned]) -> Iterator[str]:
    yield f"{name}: {len(plans)} sample(s), {sum(len(one.jobs) for one in plans.values())} job(s)\n"
    rows = (
        [f"  {sample}", str(len({file for job in one.jobs for file in job.files}) or ""), one.size]
        for sample, one in plans.items()
    )
    yield table([["  Sample", "Files", "Jobs"], *rows])


def _task_lines(one: _Planned) -> Iterator[str]:
    yield f"{one.request.name}: {one.size}"
    if one.plan:
        summary, jobs = one.plan.summary.items(), one.jobs
        yield "\n" + table([[f"  {key}", f"{v:g}" if isinstance(v, float) else str(v)] for key, v in summary])
        yield "\n" + table([["  Job", "Work"], *([f"  {job.id}", _work(job)] for job in jobs[:JOBS_PRINTED])])
        if len(jobs) > JOBS_PRINTED:
            yield f"  ... and {len(jobs) - JOBS_PRINTED} more; --json shows all."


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
