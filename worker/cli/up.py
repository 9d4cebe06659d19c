"""`taskworker up`."""

import os
import socket
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING

import click

from worker.cli.common import note, say, show_option, warn_if_not_shown
from worker.client.client import Client
from worker.errors import Fail
from worker.monitoring.flower_login import USER, login_page, own_password, password_file
from worker.settings import Settings
from worker.settings.existing_pool import remember_pool
from worker.settings.loading import load_settings
from worker.stack.children import free_port, write_private

if TYPE_CHECKING:
    from worker.stack.local import Stack


@click.command()
@show_option
def up(folders: tuple[Path, ...] = ()) -> None:
    """Run a worker and Flower in the foreground.

    Also starts a local Redis and HTCondor pool, unless the settings name existing ones.
    """
    settings = load_settings(with_stack=False)
    if settings.runs_in_background:
        with Client(settings) as client:
            client.has_workers()
        return say(
            "For an existing pool, commands start Redis and a worker in the background, and those stay while "
            "a task is live. `taskworker up --pool private` runs the private pool."
        )
    from worker.stack.local import announce, own_stack
    from worker.stack.node import ShownPaths

    # Flower comes before the worker, or it would miss the steps of the tasks that are resumed.
    with suppress(KeyboardInterrupt), own_stack(settings, ShownPaths(folders), _start_flower) as stack:
        warn_if_not_shown(folders, stack.settings)
        if not settings.redis_url:
            remember_pool(settings.whole_home, settings.pool)
        env_file = announce(stack)
        say(f"Ready. For celery and the HTCondor bindings: . {env_file}")
        say(f"The worker's log is {stack.settings.home_path / 'worker.log'}. Ctrl-C stops everything.")
        while True:
            time.sleep(1)
            stack.supervise()


def _start_flower(stack: "Stack") -> None:
    folder = stack.settings.home_path / "flower"
    folder.mkdir(mode=0o700, exist_ok=True)
    port = _flower_port(stack.settings, folder / "port")
    # Without --conf it would run any flowerconfig.py in the current folder.
    options = ("--address=127.0.0.1", f"--port={port}", f"--conf={os.devnull}")
    kept = ("--persistent", f"--db={folder / 'rows'}", "--max-tasks=10000", "--state-save-interval=60000")
    flower = stack.start_celery("Flower", "flower", *options, *kept)
    prefix = f"/{os.environ.get('FLOWER_URL_PREFIX', '').strip('/')}".rstrip("/")
    flower.wait_until(lambda: _answers(port, prefix))
    address = f"http://127.0.0.1:{port}{prefix and prefix + '/'}"
    if os.environ.get("FLOWER_BASIC_AUTH") or os.environ.get("FLOWER_AUTH"):
        return say(f"Flower: {address}")
    write_private(page := folder / "login.html", login_page(stack.settings, address))
    say(f"Flower: {page.absolute().as_uri()}")
    # Print the password only on a terminal. Other output may go to a log that others can read.
    password = own_password(stack.settings) if sys.stdout.isatty() else f"in {password_file(stack.settings)}"
    say(f"That page logs you in. Or open {address} and log in as {USER}, with the password {password}")


def _flower_port(settings: Settings, memory: Path) -> int:
    """Return the port from the settings, or else the last one used, so that bookmarks keep working."""
    if port := settings.monitoring.flower_port:
        if obstacle := _obstacle(port):
            raise Fail(f"Flower cannot have port {port}: {obstacle}. See monitoring.flower_port.")
        return port
    with suppress(OSError, ValueError, OverflowError):
        port = int(memory.read_text())
        if not (obstacle := _obstacle(port)):
            return port
        note(f"Warning: Flower cannot have its port {port} again: {obstacle}. It moves to another.")
    port = free_port()
    write_private(memory, f"{port}\n")
    return port


def _obstacle(port: int) -> str | None:
    """Say why a port is not free. Unchecked, another stack's Flower could answer our health check."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno else str(error)
    return None


def _answers(port: int, prefix: str) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as server:
        server.request("GET", f"{prefix}/healthcheck")
        return server.getresponse().status == 200
    return False
