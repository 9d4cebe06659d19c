"""What a plugin is given."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

from worker.contracts.artifacts import ArtifactStore
from worker.contracts.commands import Commands, Dispatcher
from worker.contracts.entry_points import Kind
from worker.contracts.schedds import Directory, Gateway, ScheddStats
from worker.contracts.store import TaskStore
from worker.settings import Settings

if TYPE_CHECKING:
    from redis import Redis


class CanBeUnused(Protocol):
    """What Services needs of a Hook. That class is built on Services, so it cannot be named here."""

    def in_use(self) -> bool: ...


T = TypeVar("T")
H = TypeVar("H", bound=CanBeUnused)


class Services(Protocol):
    """The settings, other plugins, the stores and the pool. Each is made when it is first used."""

    settings: Settings
    offline: bool
    """True if there is neither Redis nor a pool, as in `taskworker plan`."""
    in_worker: bool

    def plugin(self, kind: Kind[T], name: str) -> T:
        """Return another plugin."""

    def hooks(self, kind: Kind[H]) -> Mapping[str, H]: ...
    @property
    def commands(self) -> Commands:
        """To submit, resubmit and kill."""

    @property
    def store(self) -> TaskStore:
        """To read tasks."""

    @property
    def artifacts(self) -> ArtifactStore:
        """`artifacts.of(name)` gives a task's Artifacts."""

    @property
    def condor(self) -> Gateway:
        """To reach schedds."""

    @property
    def directory(self) -> Directory: ...
    @property
    def stats(self) -> ScheddStats: ...
    @property
    def dispatcher(self) -> Dispatcher: ...
    @property
    def redis(self) -> "Redis":
        """For a plugin's own keys, which begin with its `key_prefix`."""
