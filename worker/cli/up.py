"""`taskworker up`."""

import time
from contextlib import suppress

import click

from worker.cli.common import say
from worker.settings.loading import load_settings
from worker.stack.local import announce, own_stack


@click.command()
def up() -> None:
    """Run the whole service in the foreground, starting whatever the settings do not name."""
    with suppress(KeyboardInterrupt), own_stack(load_settings(with_stack=False)) as stack:
        env_file = announce(stack)
        say(f"Ready. For celery and the HTCondor bindings: . {env_file}")
        say(f"The worker's log is {stack.settings.home_path / 'worker.log'}. Ctrl-C stops everything.")
        while True:
            time.sleep(1)
            stack.supervise()
