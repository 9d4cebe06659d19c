"""The version of each stored format, and the way from one version to the next.

A version goes up with any change, even a new field: a release that did not know it would drop it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from worker.errors import Fail
from worker.model.migrations import node_with_codes, record_with_codes


@dataclass(frozen=True)
class Format:
    version: int = 1
    migrations: dict[int, Callable[[Any], Any]] = field(default_factory=dict)
    """By the version that each reads. It gets the parsed JSON, and returns that of the next version.
    A version that only adds fields with defaults needs none."""

    def migrations_from(self, stored: int) -> list[Callable[[Any], Any]]:
        if stored > self.version:
            raise Fail(f"This was stored in format {stored} by a newer release; upgrade to read it.")
        return [
            self.migrations[number] for number in range(stored, self.version) if number in self.migrations
        ]


FORMATS = {
    "worker.model.record.Record": Format(3, {2: record_with_codes}),
    "worker.model.request.TaskRequest": Format(3),
    "worker.model.jobs.Node": Format(3, {2: node_with_codes}),
    "worker.model.jobs.Plan": Format(3),
    "worker.model.dataset.Dataset": Format(3),
    "worker.model.events.TaskEvent": Format(1),
    "worker.model.round_copy.RoundCopy": Format(2),
    "worker.contracts.schedds.Listing": Format(1),
    "worker.contracts.schedds.Stats": Format(1),
    "worker.store.schedd_history.Sample": Format(1),
}
_UNLISTED = Format()


def format_of(kind: type) -> Format:
    return FORMATS.get(f"{kind.__module__}.{getattr(kind, '__name__', '')}", _UNLISTED)
