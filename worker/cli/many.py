"""Commands that take several tasks: choosing them, asking first, and going on when one fails.

If the local stack has stopped, a command that changes tasks starts it and waits for them.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import click

from worker.cli.campaign_text import campaign_exit_status, campaign_lines
from worker.cli.common import (
    exit_status,
    ignored_flags,
    note,
    print_json,
    reading,
    say,
    stack_is_stopped,
    table,
)
from worker.cli.main import use_pool
from worker.cli.task_text import BRIEF, AdviceContext, summary_rows, task_lines
from worker.client.campaign import BySample
from worker.client.client import Client
from worker.client.names import is_campaign, request_name, tasks_in
from worker.client.view import task_json
from worker.contracts.storage import UnknownTask, Unreadable
from worker.errors import Refuse, SettingsError, TaskWorkerError, quoted
from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.record import Record
from worker.model.states import Status
from worker.settings import Settings
from worker.settings.loading import other_pool
from worker.store.recoveries import recoveries_of

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask before acting on several tasks.")
STATUSES = click.Choice([status.value for status in Status], case_sensitive=False)


class _NotFound(Refuse):
    """A typed name fits no task. Commands look up all names first, so nothing has been asked or done yet."""


@dataclass(frozen=True)
class ChosenTasks:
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
        """Return whole names. With --user alone, `fits` chooses among that user's tasks.

        --status replaces `fits`. An unreadable task is always included, so that the command reports it.
        """
        store = client.services.store
        if self.typed:
            try:
                found = {typed: client.find(typed, self.user, own=own) for typed in self.typed}
            except UnknownTask as error:
                raise error if error.deletion else _NotFound(str(error), error.code) from None
            newest = {typed: max(tasks_in(store, name), default=name) for typed, name in found.items()}
            _refuse_if_newer_elsewhere(newest, client.services.settings)
            names = list(dict.fromkeys(found.values()))
            if self.statuses and any(map(is_campaign, names)):
                raise Refuse("--status chooses among tasks, and does not go with a campaign's name.")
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
        """As `names`, without the recoveries and merges of chosen tasks, since a task covers those."""
        names = self.names(client, lambda record: fits(record) or bool(record.recovered_as))
        store, covered = client.services.store, set[str | None]()
        for record in store.get_many(names):
            covered.add(record.merged_as)
            with suppress(Unreadable):  # the command reports it, with the first task
                for task in chain([record], recoveries_of(store, record)):
                    covered.add(task.recovered_as)
        return [name for name in names if name not in covered]

    def folder(self, out: Path | None, name: str, client: Client) -> Path:
        """Return where a task's files go. As under CRAB, a project folder has a place for them."""
        from worker.client.fetch import own_folder

        if out is None and (project := self.project_folder(name, client)):
            return project / "results"
        if is_campaign(name):
            return Path(out or "", name if self.many else "")
        return own_folder(out or Path(), name) if self.many else out or Path()

    def project_folder(self, name: str, client: Client) -> Path | None:
        folders = (Path(typed) for typed in self.typed if Path(typed).name.startswith("crab_"))
        return next((f for f in folders if f.is_dir() and client.find(f, self.user) == name), None)


def _refuse_if_newer_elsewhere(found: dict[str, str], settings: Settings) -> None:
    """A trial on one of the home's pools must not be taken for the later task on the other.

    The other's Redis may be stopped, so its tasks are known by their folders of artifacts.
    """
    parts = {typed: name for typed, name in found.items() if typed != name and typed in name}
    if not (parts and (other := other_pool())):
        return
    theirs = sorted(folder.name for folder in replace(settings, pool=other).home_path.glob("artifacts/*"))
    for typed, name in parts.items():
        if newer := [task for task in theirs if task > name and request_name(task) == request_name(name)]:
            raise Refuse(
                f"{quoted(typed)} fits {name} on the {settings.pool} pool, and {newer[-1]} on the {other} "
                "pool. Give the whole name, or --pool."
            )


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
    @ignored_flags("--instance", "--proxy", "--voRole", "--voGroup")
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
        chosen = ChosenTasks((*names, *more), user, statuses)
        try:
            function(chosen, **rest)
        except _NotFound:
            if not (other := other_pool()):
                raise
            use_pool(click.get_current_context(), other)
            function(chosen, **rest)

    return command


def ask_first(verb: str, chosen: ChosenTasks, names: Sequence[str], client: Client, *, yes: bool) -> None:
    if chosen.many and names:
        rows = summary_rows(client.services.store.get_many(names))
        rows += [[name, "a campaign", "", ""] for name in names if is_campaign(name)]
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


def for_samples(client: Client, campaign: str, act: Callable[[str, str], Outcome]) -> Outcome:
    """Call `act` with the name and the task of each sample. The value is a BySample of their values."""
    done: BySample[Any] = client.campaign(campaign).each(act)
    json = {sample: outcome.json for sample, outcome in done.items()}
    json |= {sample: {"error": str(error)} for sample, error in done.errors.items()}
    status = max([*(outcome.status for outcome in done.values()), *map(status_for, done.errors.values())])
    done.update({sample: outcome.value for sample, outcome in done.items()})
    return Outcome(done, {"name": campaign, "samples": dict(sorted(json.items()))}, status)


def whole_or_not(outcome: Outcome, *, as_json: bool) -> Outcome:
    """Add the verdict on all samples to what `for_samples` has returned for `outputs` or `report`."""
    found = outcome.value
    lacking = [*found.errors, *(sample for sample, one in found.items() if not one.complete)]
    verdict = f"The data of all {len(found)} sample(s) is whole."
    if lacking:
        verdict = f"The campaign's data is not whole: see {some_of(lacking)}."
    if not as_json:
        say(f"\n{verdict}")
    assert isinstance(outcome.json, dict)
    return Outcome(found, outcome.json | {"complete": not lacking, "verdict": verdict}, outcome.status)


def keep(*values: object) -> None:
    """Hand the results to crabCommand, which has put a list for them into click's context."""
    if (kept := click.get_current_context().find_object(list)) is not None:
        kept.extend(values)


def status_for(error: TaskWorkerError) -> int:
    return 2 if isinstance(error, Refuse | SettingsError) else 1


wait_option = click.option(
    "--wait", is_flag=True, help="Return when the task has ended, with its exit status."
)


@dataclass(frozen=True)
class Acting:
    client: Client
    names: list[str]
    situation: AdviceContext

    @property
    def must_wait(self) -> bool:
        """Whether this command started the stack, which then stops when the command ends."""
        return self.situation.stack_is_stopped

    def outcome(self, name: str, *, wait: bool, as_json: bool, tell: Callable[[str], None] = say) -> Outcome:
        if is_campaign(name):
            campaign = self.client.campaign(name)
            whole = campaign.wait() if wait else campaign.status()
            if wait and not as_json:
                tell("\n".join(campaign_lines(whole, self.situation)))
            return Outcome(name, as_json and asdict(whole), campaign_exit_status(whole) if wait else 0)
        view = self.client.wait(name) if wait else self.client.status(name)
        if wait and not as_json:
            tell("\n".join(task_lines(view, BRIEF, self.situation)))
        return Outcome(name, as_json and task_json(view), exit_status(view.outcome) if wait else 0)


@contextmanager
def acting(
    verb: str, chosen: ChosenTasks, fits: Callable[[Record], bool], *, yes: bool, shown: tuple[Path, ...] = ()
) -> Iterator[Acting]:
    stopped = stack_is_stopped()
    with reading(quietly=True) as client:
        names = chosen.names(client, fits, own=True)
        ask_first(verb, chosen, names, client, yes=yes)
        if not (stopped and names):
            if shown:
                note("Warning: --show has no effect, since this command does not start the pool.")
            yield Acting(client, names, AdviceContext())
            return
        from worker.stack.task_paths import inputs_of

        inputs = inputs_of(
            client.services, [task for name in names for task in tasks_in(client.services.store, name)]
        )
    from worker.client.local import local_client

    note("Starting the local stack, until the work is done.")
    with local_client(shown, inputs) as client:
        yield Acting(client, names, AdviceContext(stack_is_stopped=True, shown=shown))
