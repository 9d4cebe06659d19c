"""The ways in which an action, a plugin or a command can stop. Every message is for a user to read.

`Mistakes` gathers several refusals into one, so that the user can correct them all at once.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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

    @property
    def each(self) -> Sequence["Refuse"]:
        """The single mistakes that it reports."""
        return [self]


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


MAX_REPORTED = 40


class _Several(Refuse):
    def __init__(self, each: Sequence[Refuse], *, are_all: bool, preface: str = "") -> None:
        count = len(each) if are_all else f"At least {len(each)}"
        listed = f"{count} things are wrong:" + "".join(f"\n  - {one}" for one in each)
        super().__init__(f"{preface} {listed if each[1:] else each[0]}".lstrip(), each[0].code)
        self._each = each

    @property
    def each(self) -> Sequence[Refuse]:
        return self._each


def refuse_all(messages: Sequence[str], preface: str = "") -> None:
    """Raise Refuse with all of the messages, if there is any."""
    if messages:
        raise _Several([*map(Refuse, messages)], are_all=True, preface=preface)


class Mistakes:
    """Gathers refusals, to raise them as one."""

    def __init__(self) -> None:
        self._found: dict[str, Refuse] = {}
        self._faulty_keys: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, message: str, about: str | None = None) -> None:
        with self.noted(about):
            raise Refuse(message)

    @contextmanager
    def noted(self, about: str | None = None) -> Iterator[None]:
        """Note a Refuse in the block, and go on after it.

        `about` names the key at fault. Later refusals that mention this key are dropped, as they would only
        follow from this one.
        """
        try:
            yield
        except Refuse as refusal:
            for one in refusal.each:
                if about or self._faulty_keys.isdisjoint(re.findall(r"\w+", str(one))):
                    self._found.setdefault(str(one), one)
            self._faulty_keys.update(filter(None, [about]))
        if len(self._found) >= MAX_REPORTED:
            self.refuse()

    def refuse(self) -> None:
        """Raise Refuse, if anything was noted."""
        if found := list(self._found.values()):
            raise found[0] if len(found) == 1 else _Several(found, are_all=len(found) < MAX_REPORTED)
