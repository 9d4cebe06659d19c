"""The base class of plugins, and the findings that they and other checks give to `taskworker doctor`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from worker.contracts.services import Services


class Verdict(StrEnum):
    """How a check came out."""

    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """A line of `taskworker doctor`."""

    check: str
    verdict: Verdict
    detail: str
    remedy: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, Verdict.OK, detail)


def skipped(check: str, why: str) -> Finding:
    return Finding(check, Verdict.SKIPPED, why)


def warning(check: str, problem: object, remedy: str) -> Finding:
    return Finding(check, Verdict.WARNING, str(problem), remedy)


def failed(check: str, problem: object, remedy: str) -> Finding:
    return Finding(check, Verdict.FAILED, str(problem), remedy)


class Plugin:
    """The base of plugins, with `settings` and `services`.

    Made once per process, and used by several threads. Raise SettingsError in __init__ for bad settings.
    """

    def __init__(self, services: Services) -> None:
        self.services = services
        self.settings = services.settings

    def findings(self) -> Iterable[Finding]:
        """Return the plugin's checks for `taskworker doctor`, which asks each plugin that the settings
        use."""
        return ()
