"""`taskworker up`."""

import os
import socket
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import click

from worker.cli.common import note, say
from worker.errors import Fail
from worker.settings import Settings
from worker.settings.loading import load_settings
from worker.stack.children import free_port
from worker.stack.local import Stack, announce, own_stack
from worker.stack.node import Shown, seen_on_stack

show_option = click.option(
    "--show",
    "folders",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    callback=lambda _context, _option, paths: tuple(path.absolute() for path in paths),
    help="A folder or file that jobs on the local pool may read. May be repeated.",
)


@click.command()
@show_option
def up(folders: tuple[Path, ...] = ()) -> None:
    """Run the whole service and Flower in the foreground, starting whatever the settings do not name."""
    settings = load_settings(with_stack=False)
    with suppress(KeyboardInterrupt), own_stack(settings, Shown(folders)) as stack:
        warn_if_not_shown(folders, stack.settings)
        say(f"Flower: {_start_flower(stack)}")
        env_file = announce(stack)
        say(f"Ready. For celery and the HTCondor bindings: . {env_file}")
        say(f"The worker's log is {stack.settings.home_path / 'worker.log'}. Ctrl-C stops everything.")
        while True:
            time.sleep(1)
            stack.supervise()


def warn_if_not_shown(folders: tuple[Path, ...], settings: Settings) -> None:
    seen = seen_on_stack(settings)
    for folder in folders:
        if not (seen and seen.view.sees(folder)):
            note(f"Warning: --show {folder} has no effect, since this command did not start the pool.")


def _start_flower(stack: Stack) -> str:
    """Return its address once it answers."""
    port = stack.settings.monitoring.flower_port or free_port()
    try:
        socket.create_server(("127.0.0.1", port)).close()  # or another stack's Flower would answer for ours
    except OSError as error:
        raise Fail(f"Flower cannot have port {port}: {error.strerror}. See monitoring.flower_port.") from None
    # Jobs on the local pool can reach loopback, so without a login nothing may be changed through it.
    read_only = not os.environ.get("FLOWER_BASIC_AUTH")
    # Without --conf it would run any flowerconfig.py in the current folder.
    options = ("--address=127.0.0.1", f"--port={port}", f"--read-only={read_only}", f"--conf={os.devnull}")
    flower = stack.start_celery("Flower", "flower", *options)
    flower.wait_until(lambda: _answers(port))
    return f"http://127.0.0.1:{port}"


def _answers(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as server:
        server.request("GET", "/healthcheck")
        return server.getresponse().status == 200
    return False
