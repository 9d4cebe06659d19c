"""Commands that take several tasks: choosing them, asking first, and going on when one fails."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import click

from worker.cli.common import note, print_json, table
from worker.cli.spelling import passed_over
from worker.cli.views import summary_rows
from worker.client.client import Client
from worker.contracts.store import Unreadable
from worker.errors import Refuse, SettingsError, TaskWorkerError
from worker.model.record import Record
from worker.model.states import Status
from worker.store.recoveries import recoveries_of

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask before acting on several tasks.")
STATUSES = click.Choice([status.value for status in Status], case_sensitive=False)


@dataclass(frozen=True)
class Chosen:
    """The tasks that a command line asks for: by name, by user or by status."""

    typed: tuple[str, ...]
    user: str | None
    statuses: tuple[str, ...]

    @property
    def many(self) -> bool:
        """Whether the JSON is a list. That depends only on what was typed, so a script can rely on it."""
        return len(self.typed) != 1

    def names(
        self, client: Client, fits: Callable[[Record], bool] = lambda _: True, *, own: bool = False
    ) -> list[str]:
        """Return the full names. With --user alone, `fits` chooses among that user's tasks.

        --status replaces `fits`. An unreadable task is always included, so that the command reports it.
        """
        store = client.services.store
        if self.typed:
            names = list(dict.fromkeys(client.find(typed, self.user, own=own) for typed in self.typed))
        else:
            client.has_workers()
            names = store.names(user=self.user)[::-1]
        if self.typed and not self.statuses:
            return names
        unfit = {
            record.name
            for record in store.get_many(names)
            if not (record.status in self.statuses if self.statuses else fits(record))
        }
        return [name for name in names if name not in unfit]

    def first_tasks(self, client: Client, fits: Callable[[Record], bool]) -> list[str]:
        """As `names`, without the recoveries of chosen tasks, since a task covers its recoveries."""
        names = self.names(client, lambda record: fits(record) or bool(record.recovered_as))
        store, covered = client.services.store, set[str | None]()
        for record in store.get_many(names):
            with suppress(Unreadable):  # the command reports it, with the first task
                for task in chain([record], recoveries_of(store, record)):
                    covered.add(task.recovered_as)
        return [name for name in names if name not in covered]

    def folder(self, out: Path | None, name: str, client: Client) -> Path:
        """Return where a task's files go. As under CRAB, a project folder has a place for them."""
        from worker.client.fetching import own_folder

        if out is None and (project := self.project_folder(name, client)):
            return project / "results"
        return own_folder(out or Path(), name) if self.many else out or Path()

    def project_folder(self, name: str, client: Client) -> Path | None:
        folders = (Path(typed) for typed in self.typed if Path(typed).name.startswith("crab_"))
        return next((f for f in folders if f.is_dir() and client.find(f, self.user) == name), None)


def takes_tasks(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command its first argument, a Chosen."""

    @click.argument("names", nargs=-1)
    @click.option("--dir", "-d", "--task", "more", multiple=True, help="A CRAB project folder, or a name.")
    @click.option("--user", help="Only this user's tasks; with no names, all of them.")
    @click.option(
        "--status",
        "--state",
        "statuses",
        type=STATUSES,
        multiple=True,
        metavar="STATUS",
        help="Only tasks in this status.",
    )
    @passed_over("--instance", "--proxy", "--voRole", "--voGroup")
    @functools.wraps(function)
    def command(
        names: tuple[str, ...],
        more: tuple[str, ...],
        user: str | None,
        statuses: tuple[str, ...],
        **rest: Any,
    ) -> None:
        if not (names or more or user):
            raise click.UsageError("Name a task, or give --user. `taskworker list` shows the names.")
        function(Chosen((*names, *more), user, statuses), **rest)

    return command


def ask_first(verb: str, chosen: Chosen, names: Sequence[str], client: Client, *, yes: bool) -> None:
    if chosen.many and names:
        rows = summary_rows(client.services.store.get_many(names))
        confirm(f"This will {verb} {len(names)} task(s):\n{table(rows)}", yes=yes)


def confirm(what: str, *, yes: bool) -> None:
    note(what)
    if not yes:
        click.echo("Go on? [y/N] ", err=True, nl=False)
        if not sys.stdin or sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refuse("Nothing was done. Answer y, or add --yes.")


@dataclass(frozen=True)
class Outcome:
    """The result of a command for one task: its JSON and its exit status."""

    value: Any = None
    """What the client returned."""
    json: object = None
    status: int = 0


Act = Callable[[str], Outcome]


def for_each(names: Sequence[str], act: Act, then: Act | None = None, *, many: bool, as_json: bool) -> None:
    """Call `act` for each task, and exit with the worst status.

    After that, `then` is called for each task for which `act` succeeded. Its outcome replaces that of `act`.
    """

    def tried(step: Act, name: str) -> Outcome:
        try:
            return step(name)
        except TaskWorkerError as error:
            if not many:
                raise
            note(f"taskworker: {name}: {error}")
            return Outcome(error, {"name": name, "error": str(error)}, status_for(error))

    outcomes = [tried(act, name) for name in names]
    if then:
        outcomes = [
            one if one.status else tried(then, name) for name, one in zip(names, outcomes, strict=True)
        ]
    if not names:
        note("No task fits.")
    if as_json and (many or outcomes):
        print_json([outcome.json for outcome in outcomes] if many else outcomes[0].json)
    keep(*(outcome.value for outcome in outcomes))
    if status := max((outcome.status for outcome in outcomes), default=0):
        sys.exit(status)


def keep(*values: object) -> None:
    """Hand the results to crabCommand, which has put a list for them into click's context."""
    if (kept := click.get_current_context().find_object(list)) is not None:
        kept.extend(values)


def status_for(error: TaskWorkerError) -> int:
    return 2 if isinstance(error, Refuse | SettingsError) else 1
