"""A Client that starts a local stack, and stops it afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from worker.client.client import Client, PathName, print_warning
from worker.client.listeners import await_listeners
from worker.settings.loading import load_settings
from worker.stack.local import any_stack
from worker.stack.node import Shown


@contextmanager
def local_client(
    show: Iterable[PathName] = (),
    inputs: Iterable[Path] = (),
    warn: Callable[[str], None] = print_warning,
) -> Iterator[Client]:
    """Yield a Client. First start Redis, a pool and a worker where needed, as `taskworker run` does.

    Jobs on a pool that it starts may read the folders in `show`, and the files in `inputs`.
    """
    shown = Shown(tuple(Path(path).absolute() for path in show), tuple(inputs))
    with any_stack(load_settings(with_stack=False), shown) as stack, Client(stack.settings, warn) as client:
        client.each_poll = stack.supervise
        yield client
        if stack.children:
            await_listeners(client.services, warn)
