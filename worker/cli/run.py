"""`taskworker run`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from worker.cli import earlier_run
from worker.cli.common import FOLDER, exit_status, file_argument, json_option, note, printable, wait_for_end
from worker.cli.listeners import await_listeners
from worker.cli.results import save_logs, save_outputs
from worker.cli.submit import check, enqueue, warn_of_unseen
from worker.cli.up import show_option, warn_if_not_shown
from worker.cli.views import show, view_of
from worker.model.record import Record
from worker.model.states import Status
from worker.planning import scratch_artifacts
from worker.services import Services
from worker.settings.loading import load_settings
from worker.stack.local import Stack, any_stack
from worker.stack.node import Shown

KILL_PATIENCE_S = 6


@click.command()
@file_argument
@click.option("--out", type=FOLDER, help="Folder for the outputs.  [default: results/<request name>]")
@show_option
@json_option
def run(file: Path, out: Path | None, as_json: bool, folders: tuple[Path, ...] = ()) -> None:
    """Run a task to its end and fetch its outputs, starting whatever the settings do not name."""
    with scratch_artifacts() as (artifacts, folder):
        checked = check(file, load_settings(), artifacts, folder, to_run=True)
        out = out or Path("results", checked.request.name.partition("_crab_")[2] or "task")
        out.mkdir(parents=True, exist_ok=True)
        note("Starting.")
        with any_stack(load_settings(with_stack=False), Shown(folders, checked.paths.found)) as stack:
            warn_if_not_shown(folders, stack.settings)
            warn_of_unseen(checked, stack.settings)
            services = Services(stack.settings)
            name = enqueue(services, checked).name
            note(f"Submitted {name}")
            _follow(services, stack, name)
            view = view_of(services, name)
            if aside := earlier_run.move_aside(out, stack.settings.home_path):
                note(f"The files of the run before this one are now in {aside}.")
            saved = save_outputs(services, view, out)
            logs = save_logs(services, view, out / "logs")
            earlier_run.remember(out, stack.settings.home_path, name, [*saved, *logs])
            if stack.children:
                await_listeners(services)
    show(view, as_json=as_json)
    note(f"\n{len(saved)} output file(s) are in {out}, and the logs in {out / 'logs'}.")
    if stack.children and view.record.status is Status.FAILED:
        note("The service has stopped with this run. To resubmit, start `taskworker up` first.")
    sys.exit(exit_status(view.record))


def _follow(services: Services, stack: Stack, name: str) -> None:
    with _progress() as draw:

        def each_poll(record: Record) -> None:
            stack.supervise()
            draw(record)

        try:
            draw(wait_for_end(services, name, each_poll))
        except KeyboardInterrupt:
            note("Interrupted: killing the task.")
            services.commands.kill(name)
            give_up = time.monotonic() + KILL_PATIENCE_S
            while time.monotonic() < give_up and not services.store.require(name).ended:
                time.sleep(0.1)
            raise


@contextmanager
def _progress() -> Iterator[Callable[[Record], None]]:
    """A bar on a terminal, and otherwise a line for each change."""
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
