"""`taskworker run`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from worker.cli.common import (
    FOLDER,
    CrabStyleCommand,
    exit_status,
    file_argument,
    json_option,
    note,
    print_json,
    say,
    show_option,
    stack_is_stopped,
)
from worker.cli.submit import only_overrides, overrides_argument
from worker.cli.task_text import BRIEF, AdviceContext, task_lines
from worker.cli.up import warn_if_not_shown
from worker.client.client import Client
from worker.client.fetch import move_earlier_run_aside, note_run
from worker.client.local import local_client
from worker.client.names import request_name
from worker.client.submit import check
from worker.client.view import task_json
from worker.errors import printable
from worker.model.record import Record
from worker.planning import scratch_artifacts
from worker.settings.loading import load_settings

KILL_PATIENCE_S = 6


@click.command(cls=CrabStyleCommand)
@file_argument
@overrides_argument
@click.option("--out", type=FOLDER, help="Folder for the outputs.  [default: results/<request name>]")
@show_option
@json_option
def run(
    file: Path, words: tuple[str, ...], out: Path | None, as_json: bool, folders: tuple[Path, ...] = ()
) -> None:
    """Run a task to its end, and fetch its outputs and logs.

    Starts a local Redis, HTCondor pool and worker, unless the settings name existing ones.
    """
    with scratch_artifacts() as (artifacts, folder):
        checked = check(
            file, load_settings(), artifacts, folder, to_run=True, overrides=only_overrides(words)
        )
        out = out or Path("results", request_name(checked.request.name))
        out.mkdir(parents=True, exist_ok=True)
        note("Starting.")
        with local_client(folders, checked.paths.found) as client:
            home = client.services.settings.home_path
            warn_if_not_shown(folders, client.services.settings)
            name = client.enqueue(checked)
            note(f"Submitted {name}")
            _follow(client, name)
            view = client.status(name)
            if aside := move_earlier_run_aside(out, home):
                note(f"The files of the run before this one are now in {aside}.")
            verdict = view.verdict  # read while the stack still runs
            outputs, logs = client.fetch(name, out), client.fetch_logs(name, out / "logs")
            note_run(out, home, name, [*outputs.files, *logs.files])
    if as_json:
        print_json(task_json(view))
    else:
        stopped = stack_is_stopped()
        situation = AdviceContext(stopped, folders if stopped else (), out)
        say("\n".join(task_lines(view, BRIEF, situation, with_verdict=False)))
    note(f"\n{len(outputs.files)} output file(s) are in {outputs.folder}, and the logs in {logs.folder}.")
    is_sound = not (outputs.damaged or outputs.changed)
    if verdict and is_sound:
        note(verdict)
    sys.exit(exit_status(view.record) or int(not is_sound))


def _follow(client: Client, name: str) -> None:
    with _progress() as draw:
        try:
            for record in client.follow(name):
                draw(record)
        except KeyboardInterrupt:
            note("Interrupted: killing the task.")
            client.kill(name)
            client.each_poll = lambda: None  # the signal may have stopped the stack too
            with suppress(TimeoutError):
                client.wait(name, KILL_PATIENCE_S)
            raise


@contextmanager
def _progress() -> Iterator[Callable[[Record], None]]:
    """Draw a progress bar on a terminal. Otherwise print a line for each change."""
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=None)

        def draw(record: Record) -> None:
            jobs = ", ".join(f"{count} {state}" for state, count in sorted(record.counts.items()))
            waiting = record.note if record.unsent_round or not record.rounds else ""
            again = f"round {len(record.rounds) - 1}" if len(record.rounds) > 1 else ""
            text = printable("  ".join(filter(None, (record.status, again, jobs, waiting))))
            if not console.is_terminal and text != progress.tasks[0].description:
                note(text)
            total = sum(record.counts.values()) or None
            progress.update(bar, description=text, total=total, completed=record.counts.get("finished", 0))

        yield draw
