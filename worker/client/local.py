"""A Client that starts a local stack, and stops it once the listeners have got all events."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from worker.client.client import Client, PathName
from worker.client.connection import print_warning
from worker.contracts.registry import LISTENERS
from worker.services import Services
from worker.settings.loading import load_settings
from worker.store.events import EventQueue


@contextmanager
def local_client(
    show: Iterable[PathName] = (),
    inputs: Iterable[Path] = (),
    warn: Callable[[str], None] = print_warning,
) -> Iterator[Client]:
    """Yield a Client. First start Redis, a pool and a worker where needed, as `taskworker run` does.

    Jobs on a pool that it starts may read the folders in `show`, and the files in `inputs`.
    For an existing pool it is a plain Client, whose Redis and worker stay while tasks are live.
    """
    if (settings := load_settings(with_stack=False)).runs_in_background:
        with Client(settings, warn) as client:
            yield client
        return
    from worker.stack.local import any_stack
    from worker.stack.node import ShownPaths

    shown = ShownPaths(tuple(Path(path).absolute() for path in show), tuple(inputs))
    with any_stack(settings, shown) as stack, Client(stack.settings, warn) as client:
        client.each_poll, client.owns_stack = stack.supervise, bool(stack.children)
        yield client
        if stack.children:
            await_listeners(client.services, warn)


PATIENCE_S = 10


def await_listeners(services: Services, warn: Callable[[str], None]) -> None:
    listeners, queue = services.hooks(LISTENERS), EventQueue(services.redis)
    queue.enrol(listeners)
    give_up = time.monotonic() + PATIENCE_S
    while behind := [name for name, count in queue.owed().items() if count and name in listeners]:
        if time.monotonic() > give_up:
            return warn(f"Some events have not reached {', '.join(behind)}. The next start delivers them.")
        time.sleep(0.1)
