"""The schedds, as plugins see them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from worker.errors import Retry
from worker.model.ads import Ad, Expr, Value
from worker.model.base import Frozen

T = TypeVar("T")


@dataclass(frozen=True)
class Submission:
    """A DAG job that is in the queue, and cannot start until `spool` is called."""

    cluster: int
    spool: Callable[[], None]


class History(list[Ad]):
    """Ads from a schedd's history."""

    is_whole = False
    """Whether the history reaches back as far as was asked. If not, a job that is missing may have run."""


class Gateway(Protocol):
    """The only way to a schedd or a collector. Every call has a deadline, and raises Retry if it fails."""

    def query(
        self, schedd: str, constraint: Expr, projection: Sequence[str], *, even_if_silent: bool = False
    ) -> list[Ad]:
        """Return the ads of the jobs in the queue that match."""

    def query_each(
        self, schedds: Sequence[str], constraint: Expr, projection: Sequence[str]
    ) -> dict[str, list[Ad] | Retry]:
        """Ask several schedds at once. One that fails has its error in the place of its ads."""

    def history(self, schedd: str, constraint: Expr, projection: Sequence[str], since: float) -> History:
        """Return the ads of the matching jobs that have left the queue since that time."""

    def remove(self, schedd: str, constraint: Expr, reason: str) -> int: ...
    def restart(self, schedd: str, constraint: Expr) -> None: ...
    def edit(self, schedd: str, constraint: Expr, attribute: str, value: Value) -> None:
        """Set an attribute in whichever jobs match."""

    def fetch(
        self,
        schedd: str,
        constraint: Expr,
        files: Sequence[str],
        folder: Path,
        deadline_s: float | None = None,
    ) -> None: ...
    def refresh_proxy(self, schedd: str, cluster: int, proxy: Path) -> None: ...
    def submit(self, schedd: str, description: str, folder: Path) -> AbstractContextManager[Submission]: ...
    def with_collector(
        self, function: Callable[..., T], *arguments: Any, collector: str | None = None
    ) -> T: ...
    def schedd_ads(self, projection: Sequence[str], collector: str | None = None) -> list[Ad]: ...
    def close(self) -> None: ...

    rationed: bool


class Listing(Frozen, frozen=True, kw_only=True):
    ads: dict[str, Ad]
    answered: float
    asked: float


class Directory(Protocol):
    """What the collectors say of the schedds."""

    def schedds(self, collector: str | None = None) -> dict[str, Ad]: ...
    def refresh(self, collector: str | None = None) -> Listing: ...
    def copy(self, collector: str | None) -> Listing | None: ...
    def location(self, schedd: str) -> Ad | None: ...
    def listed(self) -> list[str]: ...


class Stats(Frozen, frozen=True, kw_only=True, omit_defaults=False):
    successes: int = 0
    failures: int = 0
    failures_in_a_row: int = 0
    recent: str = ""
    """The latest tries, oldest first: + for a success, - for a failure."""
    total_s: float = 0
    """Time in the calls of successful submissions."""
    last_s: float = 0
    slowest_s: float = 0
    last_success: float | None = None
    last_cluster: int | None = None
    last_failure: float | None = None
    last_error: str | None = None
    rest_until: float | None = None
    """No submission is tried before this time. It is set after failures in a row, until the next success."""
    drained: bool = False
    unreachable: str | None = None
    """Why the last poll failed."""
    silent: bool = False
    """Whether it accepts connections but does not answer. Until it does, only the poll calls it."""

    @property
    def summary(self) -> str:
        text = f"{self.successes} submitted, {self.failures} failed"
        text += f" ({self.recent.count('-')} of the last {len(self.recent)})"
        if self.successes:
            text += f", {self.total_s / self.successes * 1000:.0f} ms each, last cluster {self.last_cluster}"
        return text


@dataclass(frozen=True)
class Offer:
    """A schedd that is healthy and has room."""

    name: str
    ad: Mapping[str, Any]
    """The schedd's ad in the collector."""
    weight: float
    """Its weight in `schedds.weights`."""
    dags: int
    max_dags: int


class ScheddStats(Protocol):
    """How each schedd has been doing, shared by all workers."""

    def get(self, schedd: str) -> Stats: ...
    def get_many(self, schedds: Sequence[str]) -> dict[str, Stats]: ...
    def success(self, schedd: str, cluster: int, seconds: float) -> Stats: ...
    def failure(self, schedd: str, error: str, task: str) -> Stats: ...
    def claim_probe(self, schedd: str) -> bool: ...
    def set_drained(self, schedd: str, drained: bool, by: str = "A program") -> None: ...
    def set_unreachable(self, schedd: str, error: str, *, silent: bool) -> None: ...
    def set_reachable(self, schedd: str) -> None: ...
