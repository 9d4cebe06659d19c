"""`taskworker submit`."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import click
from redis import RedisError

from worker.cli.acting import Acting, wait_option
from worker.cli.advice import Situation
from worker.cli.common import json_option, note, say
from worker.cli.many import Outcome, confirm, for_each, yes_option
from worker.cli.spelling import Lenient, passed_over
from worker.client.client import Client
from worker.client.submitting import Checked as Checked
from worker.client.submitting import check as check
from worker.client.submitting import enqueue as enqueue
from worker.client.submitting import read_with_paths as read_with_paths
from worker.errors import Fail, Refuse
from worker.mistakes import Mistakes
from worker.planning import scratch_artifacts
from worker.settings import Settings
from worker.store.connection import trouble

DEFAULT_FILE = "crabConfig.py"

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


@click.command(cls=Lenient)
@click.argument("words", nargs=-1, metavar="[FILE]... [Section.key=VALUE]...")
@click.option("--config", "-c", "configs", multiple=True, hidden=True)
@click.option("--dryrun", is_flag=True, help="Submit nothing; show the jobs, as plan does.")
@click.option("--voRole", "role", hidden=True)
@click.option("--voGroup", "group", hidden=True)
@click.option("--skip-estimates", is_flag=True, hidden=True, expose_value=False)
@passed_over("--instance", "--proxy")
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
        from worker.cli.plan import planned

        plans = {str(number): task for number, task in enumerate(tasks, 1)}
        return for_each(
            list(plans),
            lambda n: planned(plans[n], overrides, None, as_json=as_json),
            many=many,
            as_json=as_json,
        )
    with Client() as client, ExitStack() as scratch:
        checked = _check_all(tasks, overrides, client.services.settings, scratch)
        if many:
            # A script has named each file, and nothing that exists is touched.
            rows = "".join(
                f"\n  {task}: {one.request.name}" for task, one in zip(tasks, checked, strict=True)
            )
            confirm(
                f"This will submit {len(tasks)} tasks:{rows}",
                yes=yes or not (sys.stdin and sys.stdin.isatty()),
            )
        at, names = Acting(client, [], Situation()), {}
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
            return at.outcome(names[label], wait=wait, as_json=as_json, tell=note)

        return for_each(labels, act, then, many=many, as_json=as_json)


def _check_all(
    tasks: Sequence[object], overrides: dict[str, str], settings: Settings, scratch: ExitStack
) -> list[Checked]:
    """If one has a mistake none is submitted, so that the same command can be typed again."""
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
