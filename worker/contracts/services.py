"""What a plugin is given: Services, the commands, and other plugins, loaded from their entry points."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from worker.contracts.condor import Directory, Gateway, ScheddStats
from worker.contracts.storage import ArtifactStore, TaskStore, Write
from worker.errors import Refuse, SettingsError
from worker.model.record import Change, Record
from worker.model.request import ResubmitRequest, TaskRequest
from worker.model.states import Command
from worker.settings import Settings

Loaded = TypeVar("Loaded", covariant=True)


@cache
def installed_entry_points() -> dict[str, list[EntryPoint]]:
    points = entry_points()
    return {group: list(points.select(group=group)) for group in points.groups}


@dataclass(frozen=True)
class Kind(Generic[Loaded]):
    """An entry-point group, and the class that its members derive from."""

    group: str
    base: type
    needs_override: bool = False
    """Whether a member must override at least one method of `base`, although none is abstract."""

    def entries(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        for point in installed_entry_points().get(self.group, ()):
            first = found.setdefault(point.name, point)
            if first.value != point.value:
                raise SettingsError(
                    f"Two packages provide {point.name!r} in {self.group}: {first.value} and {point.value}."
                )
        return found

    def load(self, name: str) -> type[Loaded]:
        entries = self.entries()
        if name not in entries:
            close = difflib.get_close_matches(name, entries, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Installed: {', '.join(sorted(entries))}."
            raise SettingsError(f"There is no {name!r} in {self.group}. {hint}")
        try:
            loaded: type[Loaded] = entries[name].load()
        except Exception as error:
            raise SettingsError(f"{name!r} in {self.group} cannot be imported: {error}") from error
        if flaw := _flaw(loaded, self.base, self.needs_override):
            raise SettingsError(f"{name!r} in {self.group} is not a complete {self.base.__name__}: {flaw}.")
        return loaded


def _flaw(loaded: object, base: type, needs_override: bool) -> str | None:
    if not inspect.isclass(loaded) or not issubclass(loaded, base):
        return "it does not derive from that class"
    if inspect.isabstract(loaded):
        return f"it lacks {', '.join(sorted(vars(loaded)['__abstractmethods__']))}"
    methods = [name for name, value in vars(base).items() if inspect.isfunction(value)]
    if awaited := [name for name in methods if inspect.iscoroutinefunction(getattr(loaded, name))]:
        return f"{awaited[0]} is async, and would never run"
    if needs_override and all(getattr(loaded, name) is getattr(base, name) for name in methods):
        return f"it has none of {', '.join(methods)}"
    return None


class NameTaken(Refuse):
    """A task of that name exists already. A front end can recognise a repeated request by this."""

    def __init__(self, name: str) -> None:
        super().__init__(f"A task named {name} already exists.", "name_taken")


class FolderTaken(Refuse):
    """The task's folder at the storage site holds another task's outputs. A later time stamp avoids that."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            f"Another task has its outputs in {folder}, and this one could replace them. "
            "Submit it again, or choose another outputDatasetTag.",
            "folder_taken",
        )


class Commands(Protocol):
    """What users and front ends can ask for. Each is one durable write, or raises Refuse.

    `also` is applied to the record in the same write.
    """

    def submit(self, request: TaskRequest, also: Change = ...) -> Record:
        """Accept a task, or raise NameTaken. Its artifacts must be in `services.artifacts` already.

        It is also refused if its folder at a storage site would overlap with another task's.
        """

    def refuse(self, name: str, user: str, origin: str, reason: str, also: Change = ...) -> Record:
        """Store a refused task with the reason, so that its user can look it up."""

    def resubmit(self, name: str, wish: ResubmitRequest, also: Change = ...) -> Record:
        """Run failed jobs again."""

    def kill(self, name: str, also: Change = ..., *, schedd: str | None = ...) -> Record:
        """Stop a task, in whatever state."""

    def kill_unknown(self, request: TaskRequest, also: Change = ...) -> Record:
        """Stop a task that has no record here, such as one that another TaskWorker submitted."""

    def proceed(self, name: str, also: Change = ...) -> Record:
        """Continue a dry run."""

    def restart(self, name: str, also: Change = ...) -> Record:
        """Try a failed submission again from the start."""

    def abandon(self, name: str, schedd: str) -> Record: ...


class Dispatcher(Protocol):
    """Sends the message for the step that a record says is due."""

    in_worker: bool

    def actions_for(self, command: Command, request: TaskRequest) -> tuple[str, ...]: ...
    def publish(self, record: Record) -> None: ...
    def update_and_wake(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record: ...
    def backlog(self) -> int: ...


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
