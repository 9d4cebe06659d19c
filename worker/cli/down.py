"""`taskworker down`."""

import click

from worker.cli.common import say
from worker.errors import Refuse
from worker.model.base import replace
from worker.settings.loading import load_settings, running_stack
from worker.stack.background import stop


@click.command()
@click.option("--force", is_flag=True, help="If their machine does not answer, take the tasks over from it.")
def down(force: bool) -> None:
    """Stop the Redis and the worker that run in the background for an existing pool.

    Jobs run on, and the next command catches up with them.
    """
    settings = load_settings(with_stack=False)
    if host := stop(replace(settings, pool="existing"), force=force):
        say(f"Redis and the worker no longer run on {host}. Jobs run on; the next command catches up.")
    elif not settings.uses_existing_pool and running_stack(settings.home_path) is not None:
        raise Refuse(
            "The local stack runs in the foreground, under `up` or `run`. Stop it there, with Ctrl-C."
        )
    else:
        say("Nothing runs in the background.")
