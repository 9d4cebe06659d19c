"""How a job fails: its exit codes, which transfer errors are transient, and what a stop signal does.

The exit codes are the ones that CMS users know from CRAB and WMCore.
"""

from .light import Iterator, List, Optional, contextlib, re, signal

CMS_EXCEPTION = 8001
CANNOT_OPEN = 8020
NO_RELEASE = 10034
CONFIGURATION = 10040
BAD_SANDBOX = 10042
NOT_SHARED = 10044
NO_EXECUTABLE = 50110
CANNOT_EXECUTE = 50111
BAD_REPORT = 50115
NOT_ACCEPTED = 50118
CANNOT_MERGE = 50119
MEMORY = 50660
WALL_TIME = 50664
TERMINATED = 50669
NO_OUTPUT = 60302
STAGE_OUT = 60307
STAGE_OUT_FORBIDDEN = 60322
TOO_MUCH_OUTPUT = 60323
STAGE_OUT_TIMEOUT = 60403
INTERNAL = 80000
NO_PSET_HASH = 80453
UNKNOWN_ERROR = 99999


class Failure(Exception):
    """Ends the job with this exit code. The message is for the user to read."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


# What servers and copy commands say of permanent errors. Each phrase has a space, so no LFN can match it.
_PERMANENT = {
    TOO_MUCH_OUTPUT: r"quota exceeded|no space left|not have enough space|pools are full|(http|code) 507\b",
    STAGE_OUT_FORBIDDEN: r"permission (denied|refused)|operation not permitted|(http|code) 40[13]\b",
}


class TransientError(Failure):
    """The transfer is worth another try."""


def permanent_error_code(text: str) -> Optional[int]:
    """Return the job's exit code if the text describes a permanent error, else None."""
    return next((code for code, words in _PERMANENT.items() if re.search(words, text, re.IGNORECASE)), None)


LIMIT_SIGNAL = signal.SIGUSR2
"""The wrapper sends it to itself, to stop one job of a pack."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, LIMIT_SIGNAL)
_received: List[int] = []


def signal_name(number: int) -> Optional[str]:
    from signal import Signals

    return next((known.name for known in Signals if known == number), None)


def note_stop_signals() -> None:
    """From now on they stop nothing, and only `was_stopped_from_outside` tells of them."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda got, _: _received.append(got))


def was_stopped_from_outside() -> int:
    """Return the signal, or 0."""
    return next((number for number in _received if number != LIMIT_SIGNAL), 0)


def _stop(number: int, _frame: object) -> None:
    note_stop_signals()
    _received.append(number)
    raise Failure(TERMINATED, f"The job was stopped from outside, by {signal_name(number)}.")


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """In the block, a stop signal raises Failure. Later ones are ignored, so that the report is written."""
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        if was_stopped_from_outside():
            _stop(was_stopped_from_outside(), None)
        yield
    finally:
        note_stop_signals()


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
            _received.extend(came)
            _stop(came[0], None)
