"""What the wrapper does when HTCondor stops the job."""

import contextlib
import signal
from typing import Iterator, List

from .failure import TERMINATED, Failure

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop(number: int, _frame: object) -> None:
    _ignore_stop_signals()
    raise Failure(TERMINATED, f"The job was stopped from outside, by {signal.Signals(number).name}.")


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """In the block, a stop signal raises Failure. Later ones are ignored, so that the report is written."""
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        yield
    finally:
        _ignore_stop_signals()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay stop signals until the block ends, so that the wrapper knows whether a short step was done."""
    came: List[int] = []
    handlers = {number: signal.signal(number, lambda got, _: came.append(got)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if came:
            _stop(came[0], None)
