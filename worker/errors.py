"""The ways in which an action, a plugin or a command can stop. Every message is for a user to read."""

import re

_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"


def printable(text: str) -> str:
    """Replace control characters, so that text from a job cannot control the user's terminal."""
    return re.sub(_CONTROL, "?", text)


def quoted(text: str, most: int | None = None) -> str:
    """Return a user's text in quotes, for a message. Characters that cannot be seen are escaped."""
    if most is not None and len(text) > most:
        return f"{quoted(text[:most])}..."
    mark = '"' if "'" in text and '"' not in text else "'"
    return mark + "".join(c if c.isprintable() else repr(c)[1:-1] for c in text) + mark


class TaskWorkerError(Exception):
    """Base of every error that is reported without a traceback."""


class Refuse(TaskWorkerError):
    """The request is at fault. Never retried, and never held against a schedd.

    `code` is a short name of the cause for programs, such as "too_many_jobs".
    """

    def __init__(self, message: str, code: str = "refused") -> None:
        super().__init__(message)
        self.code = code


class Retry(TaskWorkerError):
    """A service is at fault and may recover. Costs one attempt.

    Naming a `schedd` counts the error against it, and moves the task on when its tries are used up.
    """

    def __init__(self, message: str, *, schedd: str | None = None) -> None:
        super().__init__(message)
        self.schedd = schedd


class Wait(TaskWorkerError):
    """Nothing to do yet. Costs no attempt, and holds neither a process nor a message.

    The step runs again when something happens to the task, or after `seconds`.
    `code` is a short name of the cause for programs, which find it in `record.step.wait_code`.
    """

    def __init__(self, message: str, *, seconds: float | None = None, code: str = "") -> None:
        super().__init__(message)
        self.seconds = seconds
        self.code = code


class Busy(Wait):
    """A Wait for a step that could not even try. Its counts of earlier errors are not reset."""


class Fail(TaskWorkerError):
    """The service cannot do this, and trying again would not help."""


class SettingsError(TaskWorkerError):
    """The settings, or a plugin that they name, cannot be used."""


class LeaseLost(Exception):
    """The task has passed to another step. Actions let this propagate."""
