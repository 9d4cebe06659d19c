"""`taskworker run`."""

import os
import shlex
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click
from redis import RedisError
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
    warn_if_not_shown,
)
from worker.cli.submit import only_overrides, overrides_argument
from worker.cli.task_text import BRIEF, AdviceContext, task_lines
from worker.client.client import Client
from worker.client.fetch import move_earlier_run_aside, note_run
from worker.client.local import local_client
from worker.client.names import request_name
from worker.client.submit import check
from worker.client.view import task_json
from worker.condor.own_pool import find_pool
from worker.errors import printable
from worker.model.record import Record
from worker.planning import scratch_artifacts
from worker.settings.loading import load_settings

KILL_PATIENCE_S = 6


@click.command(cls=CrabStyleCommand)
@file_argument
@overrides_argument
@click.option(
    "--out",
    type=FOLDER,
    help="Folder for the outputs.  [default: results/<request name>, or a storageSite folder]",
)
@show_option
@json_option
def run(
    file: Path, words: tuple[str, ...], out: Path | None, as_json: bool, folders: tuple[Path, ...] = ()
) -> None:
    """Run a task to its end, and fetch its outputs and logs.

    Starts a local Redis, HTCondor pool and worker, unless the settings name existing ones.
    Ctrl-C kills the task. Closing the terminal does not.
    """
    with scratch_artifacts() as (artifacts, folder):
        settings = load_settings()
        if settings.runs_in_background:
            settings = find_pool(settings)
        checked = check(file, settings, artifacts, folder, to_run=True, overrides=only_overrides(words))
        own = None if out else checked.request.output.folder
        out = out or Path("results", request_name(checked.request.name))
        out.mkdir(parents=True, exist_ok=True)
        note("Starting.")
        with local_client(folders, checked.paths.found) as client:
            home = client.settings_for_jobs().home_path
            warn_if_not_shown(folders, client.services.settings)
            name = client.enqueue(checked)
            _follow(client, name, out, in_background=settings.runs_in_background)
            view = client.status(name)
            if aside := move_earlier_run_aside(out, home):
                note(f"The files of the run before this one are now in {aside}.")
            verdict = view.verdict  # read while the stack still runs
            outputs, logs = (
                client.fetch(name, own.path if own else out),
                client.fetch_logs(name, out / "logs"),
            )
            verdict = outputs.verdict if own else verdict  # also names files there that do not count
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


def _follow(client: Client, name: str, out: Path, *, in_background: bool) -> None:
    way_back = (
        f"The task goes on. Come back with `taskworker status {name} --wait`, "
        f"and then `taskworker getoutput {name} --out {shlex.quote(str(out.absolute()))}`."
    )

    interrupted = False

    def hang_up(*_: object) -> None:
        """A local stack would stop with the command that started it, so that command goes on unseen."""
        stays = client.owns_stack or client.services.settings.uses_local_pool
        _last_words(f"The terminal is gone. {way_back}" if stays else way_back)
        if not stays and not interrupted:
            # Not at once: Ctrl-C can end the program that owns the terminal, and both signals come together.
            client.each_poll = lambda: sys.exit(1)

    # A login node sends SIGTERM at logout, and to processes that have run for too long.
    for number in (signal.SIGHUP, signal.SIGTERM) if in_background else (signal.SIGHUP,):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, hang_up)
    with ExitStack() as bar:
        try:
            note(f"Submitted {name}")
            if in_background:
                note(f"You may close this terminal, and come back with `taskworker status {name} --wait`.")
            draw = bar.enter_context(_progress())
            for record in client.follow(name):
                try:
                    draw(record)
                except OSError:  # the terminal is gone, and no signal has said so
                    hang_up()
        except KeyboardInterrupt:
            interrupted = True
            _kill(client, name, bar)
            raise


def _kill(client: Client, name: str, bar: ExitStack) -> None:
    """Record the kill before anything that can wait: for the terminal, or for a worker."""
    client.each_poll = lambda: None  # the signal may have stopped the stack too
    try:
        client.services.commands.kill(name)
    except RedisError:
        client.kill(name)
    with suppress(OSError):  # Ctrl-C has also ended the `tee` that reads this
        bar.close()
        note("Interrupted: killing the task.")
    client.hand_over(name)
    with suppress(TimeoutError):
        client.wait(name, KILL_PATIENCE_S)


def _last_words(text: str) -> None:
    """Write to a terminal that may be gone, and discard later output unless it goes to a file."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"\n{printable(text)}\n"))
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)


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
