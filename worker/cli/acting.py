"""For commands that change tasks. If the local stack has stopped, they start it and wait for the tasks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from worker.cli.advice import Situation
from worker.cli.common import exit_status, note, reading, say, stack_is_stopped
from worker.cli.many import Chosen, Outcome, ask_first
from worker.cli.views import BRIEF, task_lines
from worker.client.client import Client
from worker.client.view import task_json
from worker.model.record import Record

wait_option = click.option(
    "--wait", is_flag=True, help="Return when the task has ended, with its exit status."
)


@dataclass(frozen=True)
class Acting:
    client: Client
    names: list[str]
    situation: Situation

    @property
    def must_wait(self) -> bool:
        """Whether this command started the stack, which then stops when the command ends."""
        return self.situation.stack_is_stopped

    def outcome(self, name: str, *, wait: bool, as_json: bool, tell: Callable[[str], None] = say) -> Outcome:
        view = self.client.wait(name) if wait else self.client.status(name)
        if wait and not as_json:
            tell("\n".join(task_lines(view, BRIEF, self.situation)))
        return Outcome(name, as_json and task_json(view), exit_status(view.record) if wait else 0)


@contextmanager
def acting(
    verb: str, chosen: Chosen, fits: Callable[[Record], bool], *, yes: bool, shown: tuple[Path, ...] = ()
) -> Iterator[Acting]:
    stopped = stack_is_stopped()
    with reading(quietly=True) as client:
        names = chosen.names(client, fits, own=True)
        ask_first(verb, chosen, names, client, yes=yes)
        if not (stopped and names):
            if shown:
                note("Warning: --show has no effect, since this command does not start the pool.")
            yield Acting(client, names, Situation())
            return
        from worker.stack.resumed import inputs_of

        inputs = inputs_of(client.services, names)
    from worker.client.local import local_client

    note("Starting the local stack, until the work is done.")
    with local_client(shown, inputs) as client:
        yield Acting(client, names, Situation(stack_is_stopped=True, shown=shown))
