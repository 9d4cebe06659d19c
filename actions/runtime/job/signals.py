"""What the wrapper does when HTCondor stops the job."""

import contextlib
import signal
from typing import Iterator, List

from .failure import TERMINATED, Failure

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _turn_deaf() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop(number: int, _frame: object) -> None:
    _turn_deaf()
    raise Failure(TERMINATED, f"The job was stopped from outside, by {signal.Signals(number).name}.")


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """A signal ends the work, and after the work nothing interrupts the report."""
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        yield
    finally:
        _turn_deaf()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold a signal back until a short step has ended, so that it is known whether the step was made."""
    came: List[int] = []
    handlers = {number: signal.signal(number, lambda got, _: came.append(got)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if came:
            _stop(came[0], None)
