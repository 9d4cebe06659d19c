"""`taskworker run`."""

import os
import shlex
import signal
import stat
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import click
from redis import RedisError
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from worker.cli.campaign_text import campaign_exit_status, campaign_lines
from worker.cli.common import (
    FOLDER,
    CrabStyleCommand,
    exit_status,
    json_option,
    note,
    print_json,
    reading,
    say,
    show_option,
    stack_is_stopped,
    unmerged_option,
    warn_if_not_shown,
)
from worker.cli.submit import again_option, files_and_overrides, files_argument, stored_samples, submitted
from worker.cli.task_text import BRIEF, AdviceContext, task_lines
from worker.client.chained import with_input_task
from worker.client.client import Client
from worker.client.fetch import Fetched, move_earlier_run_aside, note_run
from worker.client.local import local_client
from worker.client.names import samples_in
from worker.client.submission import CheckedFile, Submission
from worker.client.view import task_json
from worker.condor.own_pool import find_pool
from worker.errors import Refuse, printable
from worker.model.dataset import some_of
from worker.model.record import Record
from worker.model.states import Status
from worker.settings.loading import load_settings
from worker.stack.task_paths import input_folders
from worker.store.campaigns import Records, Sample

KILL_PATIENCE_S = 6


@click.command(cls=CrabStyleCommand)
@files_argument
@click.option(
    "--out",
    type=FOLDER,
    help="Folder for the outputs.  [default: results/<request name>, or a storageSite folder]",
)
@again_option
@unmerged_option
@show_option
@json_option
def run(
    words: tuple[str, ...],
    out: Path | None,
    again: list[str],
    unmerged: bool,
    as_json: bool,
    folders: tuple[Path, ...] = (),
) -> None:
    """Run tasks or campaigns to their end, and fetch their outputs and logs.

    Starts a local Redis, HTCondor pool and worker, unless the settings name existing ones.
    Ctrl-C kills what it has submitted. Closing the terminal does not.
    """
    sources, overrides = files_and_overrides(words, required=True)
    with ExitStack() as scratch:
        settings = load_settings()
        if settings.runs_in_background:
            settings = find_pool(settings)
        submission = Submission(
            sources, settings, scratch, stored_samples, overrides=overrides, to_run=True, again=again
        )
        runs = [
            _Run(file, _folder(file, out, alone=not sources[1:]), bool(out), unmerged)
            for file in submission.files
        ]
        plain = [one.out for one in runs if not one.file.campaign]
        if len({*plain}) < len(plain):
            raise Refuse("Two of the files have the same requestName, so their outputs would share a folder.")
        for one in runs:
            one.out.mkdir(parents=True, exist_ok=True)
        note("Starting.")
        shown = [path for one in runs for path in one.file.paths.found]
        with local_client(folders, [*shown, *_input_folders(submission)]) as client:
            client.settings_for_jobs()
            warn_if_not_shown(folders, client.services.settings)
            submission.compare(client.services)
            _follow(client, submission, runs, in_background=settings.runs_in_background)
            for one in runs:
                one.fetch(client)
    stopped = stack_is_stopped()
    for one in () if as_json else runs:
        say("\n".join(one.lines(AdviceContext(stopped, folders if stopped else (), one.out))))
        note("\n".join(one.closing) + "\n" * bool(runs[1:]))
    if as_json:
        note("\n".join(line for one in runs for line in one.closing))
        print_json([one.json for one in runs] if runs[1:] else runs[0].json)
    sys.exit(max(one.status for one in runs))


def _input_folders(submission: Submission) -> Iterator[Path]:
    """Yield the folders of earlier tasks whose outputs these read, which a new local pool must show."""
    chained = [
        task.request
        for file in submission.files
        for task in file.tasks.values()
        if task.request.data.input_task
    ]
    if chained and stack_is_stopped():
        with reading(quietly=True) as client:
            for request in chained:
                with suppress(Refuse):  # It names a task of these files, or is refused when it is submitted.
                    yield from input_folders(client.services, with_input_task(client.services, request))


def _folder(file: CheckedFile, out: Path | None, *, alone: bool) -> Path:
    return out if out and alone else Path(out or "results", file.request_name)


@dataclass
class _Run:
    """One of the files. What is printed of it is read while the stack still runs."""

    file: CheckedFile
    out: Path
    is_out_given: bool
    unmerged: bool
    lines: Callable[[AdviceContext], Iterable[str]] = lambda _: ()
    closing: list[str] = field(default_factory=list)
    json: object = None
    status: int = 0

    def fetch(self, client: Client) -> None:
        (self._fetch_campaign if self.file.campaign else self._fetch_task)(client)

    def _fetch_task(self, client: Client) -> None:
        name = self.file.name
        current = Records(client.services.store).sample(name).current
        has_failed_later = current and current.status is not Status.COMPLETED
        view = client.status(current.name if current and has_failed_later else name)
        outputs, logs = self._fetch(client, name, self.out)
        # For a storageSite folder, the outputs' verdict also names the files there that do not count.
        verdict = (
            outputs.verdict if self.file.request.output.folder and not self.is_out_given else view.verdict
        )
        self.closing = [
            f"\n{len(outputs.files)} output file(s) are in {outputs.folder}, and the logs in {logs.folder}."
        ]
        self.closing += [verdict] if verdict and _is_sound(outputs) else []
        self.lines, self.json = partial(task_lines, view, BRIEF, with_verdict=False), task_json(view)
        self.status = exit_status(view.record) or int(not _is_sound(outputs))

    def _fetch_campaign(self, client: Client) -> None:
        campaign = client.campaign(self.file.name)
        view = campaign.status()
        done = campaign.each(lambda sample, task: self._fetch(client, task, self.out / sample)[0])
        places = some_of({str(outputs.folder.parent) for outputs in done.values()} or {str(self.out)})
        count = sum(len(outputs.files) for outputs in done.values())
        self.closing = [f"\n{count} output file(s) are in {places}, in a folder for each sample."]
        unsound = [*done.errors, *(sample for sample, outputs in done.items() if not _is_sound(outputs))]
        if lacking := {*view.failed, *unsound}:
            self.closing.append(f"The campaign's data is not whole: see {some_of(lacking)}.")
        self.lines, self.json = partial(campaign_lines, view), asdict(view)
        self.status = campaign_exit_status(view) or int(bool(unsound))

    def _fetch(self, client: Client, name: str, out: Path) -> tuple[Fetched, Fetched]:
        home = client.services.settings.home_path
        result = client.result_of(name, unmerged=self.unmerged)
        if aside := move_earlier_run_aside(out, home, result):
            note(f"The files of the run before this one are now in {aside}.")
        own = None if self.is_out_given else client.services.store.request(result).output.folder
        outputs = client.fetch(result, own.path if own else out, unmerged=True)
        logs = client.fetch_logs(name, out / "logs")
        if merge := client.services.store.require(name).merged_as:
            logs.files.extend(client.fetch_logs(merge, out / "logs/merge").files)
        note_run(out, home, result, [*outputs.files, *logs.files])
        return outputs, logs


def _is_sound(outputs: Fetched) -> bool:
    return not (outputs.damaged or outputs.changed)


def _follow(client: Client, submission: Submission, runs: list[_Run], *, in_background: bool) -> None:
    """Submit the files, and draw their progress until nothing of them can go on."""

    def come_back() -> str:
        return f"`taskworker status {' '.join(one.file.name for one in runs)} --wait`"

    def way_back() -> str:
        fetch = (
            f"`taskworker getoutput {one.file.name} --out {shlex.quote(str(one.out.absolute()))}`"
            for one in runs
        )
        return f"The task goes on. Come back with {come_back()}, and then {' and '.join(fetch)}."

    def samples() -> list[Sample]:
        return samples_in(client.services.store, dict.fromkeys(one.file.name for one in runs))

    interrupted = False

    def hang_up(*_: object) -> None:
        """A local stack would stop with the command that started it, so that command goes on unseen."""
        stays = client.owns_stack or client.services.settings.uses_local_pool
        _last_words(f"The terminal is gone. {way_back()}" if stays else way_back())
        if not stays and not interrupted:
            # Not at once: Ctrl-C can end the program that owns the terminal, and both signals come together.
            client.each_poll = lambda: sys.exit(1)

    # A login node sends SIGTERM at logout, and to processes that have run for too long.
    for number in (signal.SIGHUP, signal.SIGTERM) if in_background else (signal.SIGHUP,):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, hang_up)
    with ExitStack() as bar:
        try:
            for file in submission.files:
                client.enqueue(submission, file)
                note(submitted(file) if file.campaign else f"Submitted {file.name}")
            if in_background:
                note(f"You may close this terminal, and come back with {come_back()}.")
            draw = bar.enter_context(_progress())
            records = {task.name: task for sample in samples() for task in (*sample.tasks, *sample.merges)}
            for record in client.follow_samples(samples):
                try:
                    records[record.name] = record
                    draw(records.values())
                except OSError:  # the terminal is gone, and no signal has said so
                    hang_up()
        except KeyboardInterrupt:
            interrupted = True
            _kill(client, [name for one in runs for name in one.file.added.values()], bar)
            raise


def _kill(client: Client, added: list[str], bar: ExitStack) -> None:
    """Record the kills before anything that can wait: for the terminal, or for a worker."""
    client.each_poll = lambda: None  # the signal may have stopped the stack too

    def kill_with(kill: Callable[[str], Record]) -> list[str]:
        samples = reversed(samples_in(client.services.store, added))
        return [kill(task.name).name for s in samples for task in (*s.merges, *s.tasks) if not task.ended]

    try:
        killed = kill_with(client.services.commands.kill)
    except RedisError:
        client.has_workers()  # starts the Redis of an existing pool again
        killed = kill_with(client.kill)
    with suppress(OSError):  # Ctrl-C has also ended the `tee` that reads this
        bar.close()
        note("Interrupted: killing the task.")
    client.hand_over(*killed)
    with suppress(TimeoutError):
        for _ in client.follow(*killed, timeout_s=KILL_PATIENCE_S):
            pass


def _last_words(text: str) -> None:
    """Write to a terminal that may be gone, and discard later output unless it goes to a file."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"\n{printable(text)}\n"))
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)


@contextmanager
def _progress() -> Iterator[Callable[[Collection[Record]], None]]:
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

        def draw(records: Collection[Record]) -> None:
            counts = Counter[str]()
            for record in records:
                counts.update(record.counts)
            jobs = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
            if len(records) == 1:
                waiting = record.note if record.unsent_round or not record.rounds else ""
                begun = [r.number for r in record.rounds if r not in record.waiting_rounds]
                again = f"round {begun[-1]}" if begun[1:] else ""
                parts = [record.status, again, jobs, waiting]
            else:
                parts = [f"{sum(one.ended for one in records)} of {len(records)} tasks have ended", jobs]
            text = printable("  ".join(filter(None, parts)))
            if not console.is_terminal and text != progress.tasks[0].description:
                note(text)
            progress.update(bar, description=text, total=counts.total() or None, completed=counts["finished"])

        yield draw
